"""Images from a checkpoint to logits, against transformers' processors and models."""

import copy

import numpy as np
import pytest

import quantkit
from quantkit.sources.prepare import convert_model
from tests.images.checkpoints import FAMILIES, asking, drawing, noise, prompt_of, write_small_files
from tests.runtime.common import F16_CACHE_ERROR

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.27")

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROCESSORS = {"smol": "Idefics3", "gemma3": "Gemma3", "gemma4": "Gemma4", "qwen": "Qwen2VL"}
# One is scaled down and one up, and neither has a whole number of patches or windows.
PICTURES = [noise(101, 67), noise(13, 22, seed=1)]


def random_model(name):
    config = copy.deepcopy(FAMILIES[name][0])
    config = transformers.AutoConfig.for_model(config.pop("model_type"), **config)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    torch.manual_seed(0)
    for key, values in model.state_dict().items():
        if key.endswith(("_min", "_max")):
            values.fill_(1.5 if key.endswith("_max") else -1.3)
        elif values.dim() > 1:
            values.normal_(0, 0.3 if "embed_tokens" in key or "pos" in key else values[0].numel() ** -0.5)
        elif name.startswith("gemma4") and key.endswith("q_norm.weight"):
            values.uniform_(0.15, 0.35)  # it stands in for the scale of the scores, which this family lacks
        elif key.endswith("std_scale"):
            values.uniform_(0.5, 1.5)
        else:
            values.copy_((0 if key.endswith("bias") else values) + 0.2 * torch.randn_like(values))
    return model


def their_inputs(name, ids, image_id):
    kind = next(kind for start, kind in PROCESSORS.items() if name.startswith(start))
    inputs = dict(
        getattr(transformers, f"{kind}ImageProcessorPil")(**FAMILIES[name][1])(PICTURES, return_tensors="pt")
    )
    inputs = {key: value for key, value in inputs.items() if not key.startswith("num_")}
    if name != "smolvlm":
        inputs["token_type_ids" if name == "gemma3" else "mm_token_type_ids"] = (ids == image_id).long()
    return inputs


@pytest.mark.parametrize("name", FAMILIES)
def test_a_converted_checkpoint_gives_its_own_logits(name, tmp_path):
    theirs = random_model(name)
    theirs.save_pretrained(tmp_path)
    write_small_files(tmp_path, name)
    convert_model(str(tmp_path), tmp_path / "m.gguf", "F32")
    ours = quantkit.load(tmp_path / "m.gguf", backend="reference")
    prompt = prompt_of(ours, asking("Is", PICTURES[0], "the same as", PICTURES[1], "or is it not?"))
    image_id = theirs.config.image_token_id
    ids = torch.tensor([[image_id if token < 0 else token for token in prompt]])
    with torch.no_grad():
        want = theirs(input_ids=ids, **their_inputs(name, ids, image_id)).logits[0].numpy()
    got = ours._engine.all_logits(prompt)
    np.testing.assert_allclose(got, want, rtol=0, atol=F16_CACHE_ERROR / 2)


@pytest.fixture(scope="module")
def smolvlm_processor():
    try:
        return transformers.AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    except OSError as error:
        pytest.skip(f"cannot reach {SMOLVLM} on the Hugging Face hub: {type(error).__name__}")


def test_smolvlm_describes_a_drawing_as_in_transformers(smolvlm_processor):
    def their_inputs(messages, **options):
        text = smolvlm_processor.apply_chat_template(messages, add_generation_prompt=True)
        return smolvlm_processor(text=text, images=[drawing()], return_tensors="pt", **options)

    def ids_of(model):
        return [
            smolvlm_processor.image_token_id if token < 0 else token for token in prompt_of(model, messages)
        ]

    messages = asking(drawing(), "Describe the shapes and their colours.")
    split = quantkit.load(f"{SMOLVLM}:F16", backend="reference")  # which loads nothing
    assert ids_of(split) == their_inputs(messages).input_ids[0].tolist()

    ours = quantkit.load(f"{SMOLVLM}:F16", image_max_tokens=64)  # each tile takes seconds
    inputs = their_inputs(messages, size={"longest_edge": 512})
    assert ids_of(ours) == inputs.input_ids[0].tolist()
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    reply = theirs.generate(**inputs, max_new_tokens=20, do_sample=False)[0, len(inputs.input_ids[0]) :]
    got = "".join(ours.chat(messages, max_tokens=20, temperature=0))
    assert got == smolvlm_processor.decode(reply, skip_special_tokens=True)
    assert "red" in got.lower()
