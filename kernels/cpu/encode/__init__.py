"""One encoder per quantized type. `lanes.py` says what an encoder sees, and `launch.py` runs them."""

from quantkit.kernels.cpu.encode import floating, lattices, nested, single
from quantkit.kernels.cpu.encode.lanes import Encoder

__all__ = ["ENCODERS"]

ENCODERS: dict[str, Encoder] = single.ENCODERS | floating.ENCODERS | nested.ENCODERS | lattices.ENCODERS
