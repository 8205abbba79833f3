"""Backends that dequantize and multiply packed weights."""

BACKEND_NAMES = ("auto", "reference", "cpu", "triton", "cuda")
DEVICE_PATTERN = r"auto|cpu|cuda(:[0-9]{1,4})?"
