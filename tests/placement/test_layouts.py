"""What goes where, for described machines, with the headers of real models."""

import pytest

from quantkit.errors import ArgumentError
from quantkit.format import open_gguf
from quantkit.graph.weights import Weights
from quantkit.runtime.cache.step import CPU_ROWS, GPU_ROWS
from tests.placement.common import GIB, MIB, expert_devices, layout_of, placer_for
from tests.tiny_models import write_llama

STAGES = 21  # Ling's layers and its head
LAYER_OF_EXPERTS = 500 * MIB


def test_a_model_that_one_gpu_holds_uses_one(ling):
    layout = layout_of(ling, 8, 16, 16)
    assert (layout.fits, layout.used, layout.capacity.rows) == (True, ["cuda:1"], GPU_ROWS)


def test_layers_are_spread_in_proportion_to_memory(ling):
    layout = layout_of(ling, 9, 5)
    assert (layout.fits, layout.used) == (True, ["cuda:0", "cuda:1"])
    assert layout.homes == sorted(layout.homes)
    first, second = (layout.shares[name] for name in layout.used)
    assert first.footprint.total / (9 * GIB) == pytest.approx(second.footprint.total / (5 * GIB), abs=0.1)


@pytest.mark.parametrize("gpus", [(2,), (5,), (9,), (4, 4), (2, 6, 3)], ids=str)
def test_experts_stay_on_the_cpu_only_as_needed(ling, gpus):
    layout = layout_of(ling, *gpus)
    assert layout.fits
    assert "cpu" not in layout.homes
    assert (layout.shares["cpu"].footprint.kv_cache_bytes, layout.capacity.rows) == (0, CPU_ROWS)
    waiting = {layout.homes[layer] for layer, device in expert_devices(layout).items() if device == "cpu"}
    assert waiting
    assert all(-layout.shares[gpu].excess < LAYER_OF_EXPERTS for gpu in waiting)


def test_attention_leaves_the_gpu_last(ling):
    layout = layout_of(ling, 4, context=133072)
    on_gpu = layout.homes.count("cuda:0")
    assert layout.fits
    assert layout.homes == ["cpu"] * (STAGES - on_gpu) + ["cuda:0"] * on_gpu
    assert set(expert_devices(layout).values()) == {"cpu"}
    assert not layout_of(ling, 4, context=133072, gpu_layers=on_gpu + 1, cpu_moe=True).fits


def test_a_gpu_too_small_for_anything_is_left_alone(ling):
    assert layout_of(ling, 0.25).used == ["cpu"]
    assert layout_of(ling, 0.25, 4).used == ["cpu", "cuda:1"]


def test_asking_for_a_gpu_keeps_every_layer_on_it(ling):
    assert layout_of(ling, 4, 4, device="cuda:1").used == ["cpu", "cuda:1"]
    layout = layout_of(ling, 4, context=133072, device="cuda")
    assert (layout.fits, set(layout.homes)) == (False, {"cuda:0"})
    assert layout_of(ling, 16, device="cpu").used == ["cpu"]


@pytest.mark.parametrize(("value", "count"), [(0, 0), (1, 1), (5, 5), (20, 20), (99, 21), ("ALL", 21)])
def test_ngl_counts_from_the_head_and_takes_the_experts_along(ling, value, count):
    layout = layout_of(ling, 4, gpu_layers=value)
    assert layout.homes == ["cpu"] * (STAGES - count) + ["cuda:0"] * count
    assert list(expert_devices(layout).values()) == layout.homes[1:-1]
    assert layout.fits == (count <= 5)


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({"tensor_split": "3,1"}, [0, 16, 5]),
        ({"tensor_split": [0.5, 0.5]}, [0, 11, 10]),
        ({"tensor_split": "0/1"}, [0, 0, 21]),
        ({"tensor_split": "1"}, [0, 21, 0]),
        ({"tensor_split": "1,2", "gpu_layers": 9}, [12, 3, 6]),
    ],
)
def test_tensor_split_shares_out_layers_as_llama_cpp_does(ling, options, counts):
    homes = layout_of(ling, 16, 16, **options).homes
    assert homes == sorted(homes)
    assert [homes.count(name) for name in ("cpu", "cuda:0", "cuda:1")] == counts


def test_a_split_without_ngl_still_fits(ling):
    layout = layout_of(ling, 3, 3, context=133072, tensor_split="1,1")
    assert (layout.fits, layout.homes[0], len(layout.used)) == (True, "cpu", 3)


def test_n_cpu_moe_counts_dense_layers_too(ling):
    devices = expert_devices(layout_of(ling, 16, n_cpu_moe=4))
    assert [layer for layer, device in devices.items() if device == "cpu"] == [1, 2, 3]
    assert layout_of(ling, 16, n_cpu_moe=0).used == ["cuda:0"]


def test_the_first_rule_that_matches_wins(ling):
    rules = [r"blk\.1[0-9]{1,1}\..*exps=CUDA1,blk\.1.*exps=cuda:0"]
    devices = expert_devices(layout_of(ling, 16, 16, override_tensor=rules, cpu_moe=True))
    assert list(devices.values()) == ["cuda:0"] + ["cpu"] * 8 + ["cuda:1"] * 10


def test_a_layers_experts_move_together_and_say_so(ling, caplog):
    layout = layout_of(ling, 16, override_tensor={"ffn_(up|down)_exps": "CPU"})
    assert set(expert_devices(layout).values()) == {"cpu"}
    assert "in 19 layer(s) the rules move all three" in caplog.text


def test_a_rule_that_comes_too_late_is_pointed_out(ling, caplog):
    layout_of(ling, 16, override_tensor=["exps=CPU", "blk.3.*exps=CUDA0"])
    assert "-ot blk.3.*exps=CUDA0 has no effect" in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"override_tensor": "exps=CPU,experts=CPU"}, "-ot experts=CPU matches no tensor of .*Ling"),
        ({"override_tensor": "exp_probs_b=CPU"}, "no place of their own"),
        ({"override_tensor": "exps=CUDA1"}, "needs cuda:1, but the devices in use are cpu, cuda:0"),
        ({"override_tensor": "exps=GPU"}, "names the device 'GPU'"),
        ({"override_tensor": "(exps=CPU"}, "not a regular expression"),
        ({"override_tensor": "exps"}, "not REGEX=DEVICE"),
        ({"override_tensor": "exps=CPU,attn"}, "not REGEX=DEVICE"),
        ({"override_tensor": 3}, "not REGEX=DEVICE"),
        ({"n_cpu_moe": 1}, "first layer with routed experts .* is layer 1"),
        ({"n_cpu_moe": -1}, "0 or more"),
        ({"n_cpu_moe": 3, "cpu_moe": True}, "Drop one"),
        ({"tensor_split": "1,1"}, "--tensor-split needs cuda:1"),
        ({"tensor_split": "0,0"}, "share"),
        ({"tensor_split": "nan"}, "share"),
        ({"tensor_split": 1}, "share"),
        ({"tensor_split": "1", "gpu_layers": 0}, "Drop one"),
        ({"gpu_layers": 1.5}, "number of layers"),
        ({"gpu_layers": 5, "device": "cpu"}, "asks for a GPU"),
        ({"gpu_layers": 0, "device": "cuda"}, "nothing runs on a GPU"),
        ({"gpu_layers": 0, "backend": "triton"}, "nothing runs on a GPU"),
        ({"device": "cuda:1"}, "--vram does not describe"),
        ({"cache_type_k": "q5_0"}, "Use one of f16, q8_0, q4_0"),
        ({"placement": 3}, "path of a YAML file"),
    ],
)
def test_wishes_that_cannot_be_met(ling, options, cause):
    with pytest.raises(ArgumentError, match=cause):
        layout_of(ling, 16, **options)


def test_cpu_moe_that_rules_overrule_gets_a_warning(ling, caplog):
    layout_of(ling, 16, n_cpu_moe=3, override_tensor=r"blk\.1\..*exps=CUDA0")
    assert "no effect" not in caplog.text
    layout_of(ling, 16, n_cpu_moe=2, override_tensor=r"blk\.1\..*exps=CUDA0")
    assert "--n-cpu-moe has no effect" in caplog.text


def test_options_that_would_do_nothing_are_refused(ling, r1, tmp_path):
    dense = write_llama(tmp_path / "dense.gguf", key_length=48)
    for path, options, cause in [
        (ling, {"gpu_layers": 99}, "there is none to use"),
        (dense, {"cpu_moe": True}, "--cpu-moe matches nothing"),
        (dense, {"cache_type_v": "q8_0"}, "-ctv q8_0 needs heads of a multiple of 32"),
        (r1, {"cache_type_v": "q8_0"}, "whose type -ctk sets"),
    ]:
        with pytest.raises(ArgumentError, match=cause):
            layout_of(path, **options)


@pytest.mark.parametrize(
    ("gpus", "ram", "options"),
    [((), 16, {}), ((8,), 12, {}), ((6, 3), 8, {}), ((12,), 4, {"gpu_layers": 99, "cache_type_k": "q8_0"})],
)
def test_the_largest_context_fits_and_a_little_more_does_not(ling, gpus, ram, options):
    placer = placer_for(ling, *gpus, ram=ram, **options)
    most = placer.largest_context()
    assert most > 4096
    assert placer.place(most).fits
    assert not placer.place(round(1.02 * most)).fits


def test_the_largest_context_on_the_gpu(ling):
    placer = placer_for(ling, 8)
    most = placer.largest_context(gpus_only=True)
    assert "cpu" not in placer.place(most).homes
    assert "cpu" in placer.place(round(1.02 * most)).homes


def test_experts_are_the_first_to_stay_in_the_file(ling):
    weights = Weights(open_gguf(ling))
    experts = {name for name in weights.file.tensors if "_exps" in name}
    assert layout_of(ling, ram=16).mapped(weights) == set()
    assert layout_of(ling, ram=4).mapped(weights) == experts
    assert layout_of(ling, ram=1).mapped(weights) > experts | {"output.weight"}
