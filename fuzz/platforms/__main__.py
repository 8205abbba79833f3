"""python -m fuzz.platforms arm|wine [--sample]. Exits 1 if a check fails. It sets up under build/."""

import argparse
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from filelock import FileLock

from fuzz.platforms import guests, uses
from fuzz.platforms.packages import BUILD
from fuzz.platforms.uses import Session
from quantkit.reference.types import ALL_TYPES

Checks = dict[str, Callable[[Session], object]]

_SAMPLE_TYPES = ("Q4_0", "Q4_K", "Q6_K", "IQ2_S")
_ARM: Checks = {"chat": uses.chat, "quantize": uses.quantize, "hybrid": uses.hybrid}
_WINDOWS: Checks = {
    "chat": uses.chat,
    "quantize": uses.quantize,
    "cache": uses.model_cache,
    "serve": uses.serve,
    "doctor": uses.doctor,
}
_WINDOWS_MORE: Checks = {"hybrid": uses.hybrid, "images": uses.images, "calibrate": uses.calibrate}


def _kernels(cpu: str, types: Sequence[str], session: Session) -> None:
    session.python("-m", "fuzz.platforms.kernels", cpu, sys.executable, *types)


def _pytest(arguments: list[str], session: Session) -> None:
    inside = Session(session.guest, session.guest.code)
    print(inside.python("-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments))


def _plans(options: argparse.Namespace) -> Iterator[tuple[guests.Guest, Checks]]:
    if options.platform == "wine":
        with guests.windows(bool(options.pytest)) as guest:
            yield guest, _WINDOWS if options.sample else _WINDOWS | _WINDOWS_MORE
        return
    types = options.types or (_SAMPLE_TYPES if options.sample else [each.name for each in ALL_TYPES])
    for cpu in options.cpus:
        more = _ARM if not options.sample else {"chat": uses.chat} if cpu == options.cpus[-1] else {}
        yield guests.arm(cpu, bool(options.pytest)), {"kernels": partial(_kernels, cpu, types), **more}


def _passes(name: str, check: Callable[[Session], object], session: Session) -> bool:
    start, passed = time.monotonic(), True
    try:
        check(session)
    except Exception:
        traceback.print_exc()
        passed = False
    verdict = "passed" if passed else "FAILED"
    print(f"{session.guest.name}: {name} {verdict} in {time.monotonic() - start:.0f} s", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("platform", choices=["arm", "wine"])
    parser.add_argument("--sample", action="store_true", help="fewer types and checks")
    parser.add_argument("--only", nargs="+", metavar="CHECK", help="as named in the output")
    parser.add_argument("--cpus", nargs="+", choices=guests.ARM_CPUS, default=["sdot", "i8mm"])
    parser.add_argument("--types", nargs="+", metavar="TYPE", help="for the kernel checks on Arm")
    parser.add_argument("--model", type=Path, help="a real chat model's GGUF file, to ask a question too")
    parser.add_argument("--pytest", nargs=argparse.REMAINDER, help="run those tests there instead")
    options = parser.parse_args()
    BUILD.mkdir(parents=True, exist_ok=True)
    with FileLock(BUILD / f"{options.platform}.lock"):  # a second run would replace this one's files
        sys.exit(not _all_pass(options))


def _all_pass(options: argparse.Namespace) -> bool:
    verdicts = []
    for guest, checks in _plans(options):
        if options.model:
            checks = checks | {"model": partial(uses.real_chat, model=options.model.resolve())}
        if options.pytest:
            checks = {"pytest": partial(_pytest, options.pytest)}
        if unknown := set(options.only or ()) - checks.keys():
            sys.exit(f"{', '.join(unknown)} is not among the checks: {', '.join(checks)}")
        with tempfile.TemporaryDirectory(prefix="quantkit é 猫 ") as folder:
            session = Session(guest, Path(folder))
            verdicts += [_passes(name, checks[name], session) for name in options.only or checks]
    return all(verdicts)


if __name__ == "__main__":
    main()
