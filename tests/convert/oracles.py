"""What transformers and llama.cpp's converter make of the checkpoints in `families.py`.

Both need torch, so their answers are recorded in oracles.json. To record them again, with torch,
transformers and sentencepiece installed:

    python -m tests.convert.oracles LLAMA_CPP_SOURCE
"""

import json
import re
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np

RECORD = Path(__file__).with_suffix(".json")


def sample(logits):
    """Two mixtures of all the logits of each position, with the deviation of a single logit."""
    mixer = np.random.RandomState(0).choice([-1, 1], (logits.shape[1], 2)) / logits.shape[1] ** 0.5
    return (logits @ mixer).ravel()


def fingerprint(path):
    """The model's keys, and one checksum of each kind of tensor: of their names, shapes, types and bytes."""
    from gguf import GGUFReader

    reader, tensors = GGUFReader(path), {}
    prefix = reader.fields["general.architecture"].contents() + "."
    for tensor in sorted(reader.tensors, key=lambda tensor: tensor.name):
        kind = tensor.name.split(".", 2)[-1] if tensor.name.startswith("blk.") else tensor.name
        shape = (
            tensor.shape[:1] if kind == "ffn_gate_inp_shexp.weight" else tensor.shape
        )  # one row either way
        label = f"{tensor.name} {shape.tolist()} {tensor.tensor_type.name}".encode()
        data = tensor.data.astype("<f2") if kind == "ssm_a" else tensor.data  # torch's exp may be a bit off
        tensors[kind] = zlib.crc32(label + data.tobytes(), tensors.get(kind, 0))
    return {key: field.contents() for key, field in reader.fields.items() if key.startswith(prefix)}, tensors


def _transformers_logits(folder, tokens):
    import torch
    from safetensors.torch import load_file, save_file
    from transformers import AutoModelForCausalLM

    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    if scheme := config.pop("quantization_config", None):  # its FP8 layers need a GPU
        weights, (rows, columns) = load_file(folder / "model.safetensors"), scheme["weight_block_size"]
        for name in [name for name in weights if f"{name}_scale_inv" in weights]:
            scales = torch.kron(weights.pop(f"{name}_scale_inv"), torch.ones(rows, columns))
            weights[name] = weights[name].float() * scales[: len(weights[name]), : weights[name].shape[1]]
        folder = folder / "dequantized"
        folder.mkdir()
        save_file(weights, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, use_kernels=False, output_loading_info=True
    )
    assert all(re.search("vision|visual|projector", name) for name in report["missing_keys"]), report
    with torch.no_grad():
        return model(torch.tensor(tokens)[None]).logits[0].numpy()


def _llama_cpp_conversion(folder, config):
    import gguf
    from conversion import get_model_class

    model_class = get_model_class(config["architectures"][0])
    model_class.set_vocab = lambda self: None  # it knows vocabularies only by their checksums
    # What conda-forge's build loads: no joined matrices, and a draft head only in Qwen3.5.
    model_class._SHARED_INPUT_MERGES = ()
    if issubclass(model_class, get_model_class("Qwen3NextForCausalLM")):
        model_class.no_mtp = "mtp_num_hidden_layers" not in config.get("text_config", config)
    # With the defaults of transformers' class filled in, it would take any Nemotron for one with experts.
    stated = dict(config) if config["model_type"] == "nemotron_h" else None
    model_class(
        folder, gguf.LlamaFileType.MOSTLY_F16, folder / "model.gguf", eager=True, hparams=stated
    ).write()
    return folder / "model.gguf"


def _record(source):
    sys.path[1:1] = [source, f"{source}/gguf-py"]
    sys.modules["kernels"] = None  # transformers would take the checkout's folder for that package
    from tests.convert.families import FAMILIES, TOKENS, write_family  # only now: it imports gguf

    lines = []
    for name, config in FAMILIES.items():
        with tempfile.TemporaryDirectory() as temporary:
            write_family(folder := Path(temporary), name)
            found = dict(
                zip(("keys", "tensors"), fingerprint(_llama_cpp_conversion(folder, config)), strict=True)
            )
            if config["model_type"] != "bailing_moe":  # which transformers lacks
                found["logits"] = sample(_transformers_logits(folder, TOKENS)).round(5).tolist()
        lines += [f"{json.dumps(f'{name} {part}')}: {json.dumps(value)}" for part, value in found.items()]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    _record(sys.argv[1])
