"""From any form of MODEL to quantized files: what `quantize` and `quantize_model` do."""
