"""The dense Qwen3 models."""

from quantkit.models.decoder import Decoder


class Qwen3(Decoder):
    neox = True
    qk_norm = True


GRAPH = Qwen3
