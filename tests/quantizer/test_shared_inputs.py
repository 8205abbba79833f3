"""A matrix without importance takes that of another with the same input."""

import numpy as np
import pytest

from quantkit.errors import ArgumentError
from quantkit.format import open_gguf
from quantkit.quantizer.calibration import Calibration
from quantkit.quantizer.importance import Entry, Importance
from quantkit.quantizer.shared_inputs import named_inputs, recorded_inputs
from quantkit.runtime.options.settings import Settings
from tests.tiny_decoders import DECODERS
from tests.tiny_mixtures import MIXTURES
from tests.tiny_models import CASES, write_llama

EVERY = CASES | DECODERS | MIXTURES
UNKNOWN = {"general.architecture": "not-yet-invented"}


def shapes_of(file):
    return {name: tensor.shape for name, tensor in file.tensors.items()}


def measured(file):
    chunks = np.arange(3, 35, dtype=np.int32)[None]
    return Calibration(file, Settings(backend="reference", context=32), chunks, ("t",)).run()


def renamed(importance, changes):
    """Each role gets another name, or with None is dropped."""
    entries = {}
    for name, entry in importance.entries.items():
        role = name.split(".", 2)[2].removesuffix(".weight")
        if new := changes.get(role, role):
            entries[name.replace(role, new)] = entry
    return Importance("i.gguf", entries)


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("llama", {"ffn_gate": None, "attn_q": None, "attn_v": None}),
        ("llama", {"attn_q": "attn_qkv", "attn_k": None, "attn_v": None}),
        ("granitemoe", {"ffn_up_exps": "ffn_gate_up_exps", "ffn_gate_exps": None}),
        ("granitemoe", {"ffn_up_shexp": None, "ffn_gate_shexp": None}),  # the experts' inputs, together
        ("bailingmoe2", {"attn_qkv": "attn_k"}),
        ("deepseek2", {"attn_q_a": None}),
        ("qwen35", {"ssm_alpha": "ssm_ba", "ssm_beta": None, "attn_gate": None}),
    ],
)
def test_what_is_lent_is_what_would_have_been_measured(tmp_path, case, changes):
    file = open_gguf(CASES[case].write(tmp_path / "m.gguf"))
    whole = measured(file)
    partial = renamed(whole, changes)
    assert whole.entries.keys() - partial.entries.keys()
    unknown = open_gguf(CASES[case].write(tmp_path / "u.gguf", metadata=UNKNOWN))
    assert not recorded_inputs(unknown)
    for header in (file, unknown):
        completed = partial.completed(header)
        completed.check("m.gguf", shapes := shapes_of(header))
        assert completed.entries.keys() == whole.entries.keys()
        for name in whole.entries:
            got, want = (each.weights(name, shapes[name]) for each in (completed, whole))
            np.testing.assert_allclose(got, want, 1e-4, err_msg=name)


def test_experts_take_the_shared_experts_and_no_other_input_is_lent(tmp_path, caplog):
    file = open_gguf(CASES["granitemoe"].write(tmp_path / "m.gguf"))
    lost = dict.fromkeys(("ffn_up_exps", "ffn_gate_exps", "ffn_down_shexp", "attn_output"))
    completed, shapes = renamed(measured(file), lost).completed(file), shapes_of(file)
    experts, shared = (
        completed.weights(name, shapes[name])
        for name in ("blk.1.ffn_up_exps.weight", "blk.1.ffn_up_shexp.weight")
    )
    np.testing.assert_array_equal(experts, np.tile(shared, (4, 1)))
    completed.check("m.gguf", shapes)
    assert "lacks 4 tensor(s)" in caplog.text


def test_another_models_fused_matrix_is_still_refused(tmp_path):
    file = open_gguf(write_llama(tmp_path / "m.gguf", layers=1))
    wider = Importance("i.gguf", {"blk.0.attn_qkv.weight": Entry(np.ones((1, 512), "f4"), np.ones(1))})
    with pytest.raises(ArgumentError, match=r"another model.*blk\.0\.attn_qkv"):
        wider.completed(file).check("m.gguf", shapes_of(file))


@pytest.mark.parametrize("case", EVERY)
def test_names_never_join_what_a_graph_keeps_apart(tmp_path, case):
    file = open_gguf(EVERY[case].write(tmp_path / "m.gguf"))
    groups, named = {}, named_inputs(file)
    for name, node in recorded_inputs(file).items():
        if name in named:
            groups.setdefault(named[name], {})[node] = name
    assert groups
    assert [list(group.values()) for group in groups.values() if len(group) > 1] == []
