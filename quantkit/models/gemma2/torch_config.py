"""transformers' Gemma2."""

from dataclasses import replace

from quantkit.format import GGUFFile
from quantkit.models.decoder import Decoder
from quantkit.models.mapping.torch_model import (
    FOUR_NORMS,
    TorchModel,
    require_one_rope,
    usual_model,
    with_windows,
)


def describe(file: GGUFFile, model: Decoder) -> TorchModel:
    require_one_rope(file, model)
    arguments = {
        "query_pre_attn_scalar": round(model.score_scale**-2),
        "attn_logit_softcapping": model.score_cap or None,
        "final_logit_softcapping": model.logit_cap or None,
        "attn_implementation": "eager",  # the others leave the cap on the scores out
    }
    built = with_windows(usual_model(file, model, "gemma2"), model, one_rope=True).but(arguments, FOUR_NORMS)
    return replace(built.with_centred_norms(*FOUR_NORMS), embedding_scale=model.width**0.5)
