"""transformers' NemotronH."""

from dataclasses import replace

from quantkit.format import GGUFFile
from quantkit.models.decoder import Decoder
from quantkit.models.mapping.torch_model import (
    Fill,
    TorchModel,
    layer_types,
    mamba2_fills,
    mlp_fills,
    usual_model,
)
from quantkit.models.mixers import Mamba2


def describe(file: GGUFFile, model: Decoder) -> TorchModel:
    mamba, kinds = model.mixer, layer_types(model)
    assert isinstance(mamba, Mamba2)
    for index in filter(model.ffn_widths.__getitem__, range(model.layer_count)):
        kinds[index] = "moe" if model.mixture else "mlp"
    arguments = {
        "layers_block_type": kinds,
        "layer_norm_epsilon": model.epsilon,
        "mamba_num_heads": mamba.heads,
        "mamba_head_dim": mamba.inner_width // mamba.heads,
        "n_groups": mamba.groups,
        "ssm_state_size": mamba.state_size,
        "conv_kernel": mamba.taps,
    }
    built = usual_model(file, model, "nemotron_h", one_part_each=True)
    layer = {f"mixer.{role}_proj": built.layer[f"self_attn.{role}_proj"] for role in "qkvo"}
    layer |= {"norm": Fill("attn_norm")} | mamba2_fills("mixer") | mlp_fills("mixer")
    body = {"embeddings": Fill("token_embd"), "norm_f": Fill("output_norm")}
    return replace(built.but(arguments), layer=layer, body=body)
