"""Random LoRA adapters for the checkpoints in `families.py`, under the names that PEFT saves.

What transformers and PEFT compute with them is recorded in adapters.json. To record it again, with both
installed:

    python -m tests.convert.adapters
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.convert.checkpoints import write_json
from tests.convert.families import TOKENS, save_tensors, write_family
from tests.convert.oracles import sample

RECORD = Path(__file__).with_suffix(".json")
RANK = 4
_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
_LINEAR = [*_ATTENTION, "gate_proj", "up_proj", "down_proj"]
_STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
# qwen3, gemma3 and granitemoe tie the head to the embedding.
ADAPTERS = {
    "plain": ("qwen2", {"target_modules": _LINEAR}),
    "patterns": (
        "qwen2",
        {
            "target_modules": _LINEAR,
            "use_rslora": True,
            "rank_pattern": {"layers.1.self_attn.q_proj": 2, "q_proj": 3},
            "alpha_pattern": {"^model.layers.0.*": 3, "_proj": 50},
        },
    ),
    "dora": ("qwen2", {"target_modules": [*_LINEAR, "embed_tokens", "lm_head"], "use_dora": True}),
    "biases": ("qwen2", {"target_modules": ["q_proj"], "bias": "all", "lora_bias": True}),
    "reordered-rows-new-bias": ("mixtral", {"target_modules": _ATTENTION, "lora_bias": True}),
    "tied-embedding": ("gemma3", {"target_modules": ["embed_tokens"], "modules_to_save": ["q_norm"]}),
    "tied-head": ("qwen3", {"target_modules": ["lm_head"]}),
    "tied-saved": ("qwen3", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
    "tied-rows": ("qwen3", {"target_modules": ["q_proj"], "trainable_token_indices": TOKENS[:3].tolist()}),
    "latent-attention": ("deepseek-v3", {"target_modules": ["q_b_proj", "kv_b_proj"]}),
    "each-expert": ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
    "stacks-onto-each-expert": ("qwen3moe", {"target_modules": [], "target_parameters": _STACKS}),
    "stacks-onto-stacks": (
        "granitemoe",
        {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]},
    ),
    "reordered-heads": (
        "qwen35",
        {"target_modules": ["in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj"]},
    ),
    "split-projection": (
        "qwen3next",
        {"target_modules": ["in_proj_qkvz", "in_proj_ba", "shared_expert_gate"]},
    ),
    "short-convolution": ("lfm2", {"target_modules": ["in_proj", "out_proj", "w1"]}),
    "mamba": ("nemotron_h", {"target_modules": ["in_proj", "q_proj", "up_proj"]}),
    "ungated-stacks": (
        "nemotron_h_moe",
        {"target_modules": [], "target_parameters": ["experts.up_proj", "experts.down_proj"]},
    ),
}


def _shapes(weights, config):
    shapes, weights = {}, {name.replace("backbone.", "model."): values for name, values in weights.items()}
    for name, values in ({"lm_head.weight": weights.get("model.embed_tokens.weight")} | weights).items():
        module, _, role = name.rpartition(".")
        last = module.rpartition(".")[2]
        is_target = last in config["target_modules"] and not name.startswith("mtp.")
        if last in config.get("modules_to_save", ()) or (role == "bias" and config.get("bias") == "all"):
            shapes[f"{module}.base_layer.{role}" if is_target else name] = values.shape
        if is_target and role == "weight":
            patterns = config.get("rank_pattern", {})
            rank = next((rank for ending, rank in patterns.items() if module.endswith(ending)), RANK)
            is_table = last == "embed_tokens"
            outputs, inputs = values.shape[::-1] if is_table else values.shape
            a, b = (f"lora_embedding_{x}" if is_table else f"lora_{x}.weight" for x in "AB")
            shapes |= {f"{module}.{a}": (rank, inputs), f"{module}.{b}": (outputs, rank)}
            for key, vector in (("use_dora", "lora_magnitude_vector"), ("lora_bias", "lora_B.bias")):
                shapes |= {f"{module}.{vector}": (outputs,)} if config.get(key) else {}
    if tokens := config.get("trainable_token_indices"):
        shapes["model.embed_tokens.token_adapter.trainable_tokens_delta"] = (len(tokens), 64)
    if stacks := config.get("target_parameters"):
        for name, router in weights.items():
            if match := re.fullmatch(r"(.*)\.(gate|router\.layer)\.weight", name):
                sizes = {"": (64, 96)} if len(stacks) == 1 else {".base_layer": (64, 64), "": (64, 32)}
                sizes = {".base_layer": (96, 64), "": (64, 96)} if ".mixer." in name else sizes
                for nesting, (outputs, inputs) in sizes.items():
                    shapes[f"{match[1]}.experts{nesting}.lora_A.weight"] = (RANK * len(router), inputs)
                    shapes[f"{match[1]}.experts{nesting}.lora_B.weight"] = (outputs, RANK * len(router))
    return shapes


def write_adapter(folder, weights, seed=0, **settings):
    """Return its tensors."""
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 6, "target_modules": ["q_proj"]} | settings
    rng = np.random.RandomState(seed)
    tensors = {
        f"base_model.model.{name}": rng.normal("magnitude" in name, 0.1, shape).astype(np.float32)
        for name, shape in _shapes(weights, config).items()
    }
    write_json(folder / "adapter_config.json", config)
    save_tensors(folder / "adapter_model.safetensors", tensors)
    return tensors


def write_adapted(folder, name):
    family, settings = ADAPTERS[name]
    return write_adapter(folder, write_family(folder, family), **settings)


def _record():
    sys.modules["kernels"] = None  # transformers would take the checkout's folder for that package
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    lines = []
    for name, (family, _) in ADAPTERS.items():
        with tempfile.TemporaryDirectory() as temporary:
            write_family(folder := Path(temporary), family)
            base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False)
            write_adapted(folder, name)
            with torch.no_grad():
                logits = PeftModel.from_pretrained(base, folder)(torch.tensor(TOKENS)[None]).logits[0].numpy()
        lines.append(f"{json.dumps(name)}: {json.dumps(sample(logits).round(4).tolist())}")
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    _record()
