"""Tiny random checkpoints, and their logits computed in the source's own row order."""

import json

import numpy as np
from gguf.vocab import bytes_to_unicode
from safetensors.numpy import save, save_file

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 288,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
}
TEMPLATE = "{% for m in messages %}{{ m.content }}\n{% endfor %}é"
SPECIALS = ["<s>", "</s>", "<|eom_id|>", "<|turn|>", "<|other|>"]
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def added_token(token_id, text, special=True):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": token_id, "content": text, "special": special, **flags}


def byte_level_tokenizer():
    merges = [["Ġ", "t"], ["h", "e"], ["Ġt", "he"]]
    tokens = [*SPECIALS, *sorted(bytes_to_unicode().values()), *map("".join, merges)]
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    added = [added_token(index, text) for index, text in enumerate(SPECIALS)]
    return {
        "version": "1.0",
        "added_tokens": [*added, added_token(len(tokens), "<think>", special=False)],
        "pre_tokenizer": step,
        "decoder": step,
        "model": {"type": "BPE", "vocab": {text: n for n, text in enumerate(tokens)}, "merges": merges},
    }


def write_json(path, values):
    path.write_text(json.dumps(values, indent=1, ensure_ascii=False), encoding="utf-8")


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text(encoding="utf-8")) | changes)


def random_weights(config, seed=0):
    """Every value is exact in F16 and in BF16."""
    rng = np.random.default_rng(seed)
    width, hidden, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head = config.get("head_dim") or width // heads
    queries, keys = heads * head, (config.get("num_key_value_heads") or heads) * head
    weights = {"model.embed_tokens.weight": rng.normal(0, 0.3, (config["vocab_size"], width))}
    if not config["tie_word_embeddings"]:
        weights["lm_head.weight"] = rng.normal(0, 0.3, (config["vocab_size"], width))
    weights["model.norm.weight"] = rng.uniform(0.5, 1.5, width)
    for layer in range(config["num_hidden_layers"]):
        for name in ("input_layernorm", "post_attention_layernorm"):
            weights[f"model.layers.{layer}.{name}.weight"] = rng.uniform(0.5, 1.5, width)
        for name, shape in {
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, queries),
            "mlp.gate_proj": (hidden, width),
            "mlp.up_proj": (hidden, width),
            "mlp.down_proj": (width, hidden),
        }.items():
            weights[f"model.layers.{layer}.{name}.weight"] = rng.normal(0, shape[1] ** -0.5, shape)
            if config.get("mlp_bias" if name.startswith("mlp") else "attention_bias"):
                weights[f"model.layers.{layer}.{name}.bias"] = rng.normal(0, 0.5, shape[0])
    return {name: (np.round(w * 128).clip(-255, 255) / 128).astype(np.float32) for name, w in weights.items()}


def save_weights(path, weights, dtype="F32"):
    if dtype != "BF16":
        save_file({name: w.astype({"F32": "<f4", "F16": "<f2"}[dtype]) for name, w in weights.items()}, path)
        return
    raw = save({name: (w.view(np.uint32) >> 16).astype(np.uint16) for name, w in weights.items()})
    end = 8 + int.from_bytes(raw[:8], "little")
    header = raw[8:end].replace(b'"U16"', b'"BF16"')
    path.write_bytes(len(header).to_bytes(8, "little") + header + raw[end:])


def write_checkpoint(folder, dtype="F32", sharded=False, seed=0, **changes):
    """Return the weights. `changes` go into config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIG | changes
    weights = random_weights(config, seed)
    write_json(folder / "config.json", {key: value for key, value in config.items() if value is not None})
    write_json(folder / "tokenizer.json", byte_level_tokenizer())
    names = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>"}}
    write_json(folder / "tokenizer_config.json", {**names, "chat_template": TEMPLATE})
    if sharded:
        places = {name: SHARDS[index % 2] for index, name in enumerate(weights)}
        write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": places})
        for shard in SHARDS:
            save_weights(folder / shard, {n: w for n, w in weights.items() if places[n] == shard}, dtype)
    else:
        save_weights(folder / "model.safetensors", weights, dtype)
    return weights


def _frequencies(config, head):
    """Those of each pair, and the magnitude of the rotation."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    base = rope.get("rope_theta") or config["rope_theta"]
    plain = base ** (-np.arange(0, head, 2) / head)
    kind, factor = rope.get("rope_type", rope.get("type")), rope.get("factor", 1)
    original = rope.get("original_max_position_embeddings")
    if kind == "llama3":
        low, high, wavelengths = rope["low_freq_factor"], rope["high_freq_factor"], 2 * np.pi / plain
        smooth = (original / wavelengths - low) / (high - low)
        bands = [wavelengths < original / high, wavelengths > original / low]
        return np.select(bands, [plain, plain / factor], plain * (smooth + (1 - smooth) / factor)), 1
    if kind == "yarn":
        low, high = (head * np.log(original / (2 * np.pi * b)) / (2 * np.log(base)) for b in (32, 1))
        low, high = max(0, np.floor(low)), min(head - 1, np.ceil(high))
        ramp = np.clip((np.arange(head // 2) - low) / (high - low), 0, 1)
        return plain * (1 - ramp + ramp / factor), 1 + 0.1 * np.log(factor)
    return plain / factor, 1


def source_logits(config, weights, tokens):
    heads = config["num_attention_heads"]
    head = config.get("head_dim") or config["hidden_size"] // heads
    frequencies, magnitude = _frequencies(config, head)
    turns = magnitude * np.exp(1j * np.arange(len(tokens))[:, None, None] * frequencies)

    def norm(x, name):
        return (
            x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]
        )

    def project(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def rotate_halves(x):
        turned = (x[..., : head // 2] + 1j * x[..., head // 2 :]) * turns
        return np.concatenate([turned.real, turned.imag], -1)

    embedding = weights["model.embed_tokens.weight"]
    x = embedding[tokens].astype(np.float64)
    for layer in (f"model.layers.{n}" for n in range(config["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (project(h, f"{layer}.self_attn.{n}_proj").reshape(len(x), -1, head) for n in "qkv")
        k, v = (np.repeat(part, heads // part.shape[1], axis=1) for part in (k, v))
        shares = np.tril(np.exp(np.einsum("qhd,khd->hqk", rotate_halves(q), rotate_halves(k)) / head**0.5))
        mixed = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), v)
        x = x + project(mixed.reshape(len(x), -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = project(h, f"{layer}.mlp.gate_proj"), project(h, f"{layer}.mlp.up_proj")
        x = x + project(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return norm(x, "model.norm") @ weights.get("lm_head.weight", embedding).T
