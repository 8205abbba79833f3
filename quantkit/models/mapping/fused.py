"""The matrices that some files of an architecture hold as one, and others apart."""

from quantkit.models.decoder import Decoder
from quantkit.models.mixers import DeltaNet


def fusions_of(decoder: Decoder, index: int) -> dict[str, dict[str, slice]]:
    """The rows that each part has in the matrices that a file may fuse."""

    def two(first: str, second: str, first_rows: int) -> dict[str, slice]:
        return {first: slice(first_rows), second: slice(first_rows, None)}

    fusions = {}
    if mixture := decoder.mixture_of(index):
        fusions["ffn_gate_up_exps"] = two("ffn_gate_exps", "ffn_up_exps", mixture.width)
    if index not in decoder.recurrent_layers:
        v = -decoder.kv_heads[index] * decoder.value_size
        k = v - decoder.kv_heads[index] * decoder.key_size
        fusions["attn_qkv"] = {"attn_q": slice(k), "attn_k": slice(k, v), "attn_v": slice(v, None)}
    elif isinstance(net := decoder.mixer, DeltaNet):
        fusions["attn_qkv_gate"] = two("attn_qkv", "attn_gate", net.channels)
        fusions["ssm_beta_alpha"] = two("ssm_beta", "ssm_alpha", net.heads)
    return fusions
