"""Encoders for the types whose codes pick points of a grid."""

from quantkit.kernels.cpu.encode.lanes import Encoder

ENCODERS: dict[str, Encoder] = {}
