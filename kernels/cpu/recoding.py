"""Whether IQ1 to IQ3 are recoded at load, to the types of `common/recoded_types.py`."""

import os

from quantkit.errors import ArgumentError


def wants_recoding(*, is_described: bool = False) -> bool:
    """As QUANTKIT_RECODE says, or else as suits this CPU. One that is only described is taken to gain."""
    setting = os.environ.get("QUANTKIT_RECODE", "")
    if setting not in ("", "0", "1"):
        raise ArgumentError(f"QUANTKIT_RECODE is {setting!r}. Set it to 0 or 1, or leave it unset.")
    if setting or is_described:
        return setting != "0"
    from quantkit.kernels.cpu.compiler.target import current_target

    target = current_target()
    return (target.has_avx2 or target.is_arm) and not target.has_vbmi
