"""What backends and devices are called. Apart from them, so that parsing options imports none."""

BACKEND_NAMES = ("auto", "reference", "cpu", "triton", "cuda")
DEVICE_PATTERN = r"auto|cpu|cuda(:[0-9]{1,4})?"
