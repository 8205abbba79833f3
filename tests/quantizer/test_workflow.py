"""`quantize` with no text, for several files and for the machine at hand; and `quantize_model`."""

import inspect
import json
import logging
import re
import shutil
from dataclasses import fields
from importlib.metadata import version

import pytest

import quantkit
from quantkit.cli import cli
from quantkit.format import open_gguf
from quantkit.format.output import Output
from quantkit.notices import each_notice_once, no_notices
from quantkit.quantizer.calibrated import forecast, survey
from quantkit.quantizer.calibrated.measurement import Measurement
from quantkit.quantizer.quantization import Quantization
from quantkit.quantizer.recipes import RECIPES
from quantkit.quantizer.selection import Selection
from quantkit.quantizer.texts import Texts
from quantkit.quantizing.request import Request
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.placement.hardware import Memory
from quantkit.sources.projector_names import projectors_for
from tests.commands import run_cli
from tests.convert.checkpoints import write_checkpoint
from tests.images.checkpoints import write_seeing
from tests.quantizer.commands import quantize, refusal
from tests.quantizer.test_quantize_command import importance_for
from tests.tiny_models import write_llama

LITTLE = ("--chunk-size", 16, "--chunks", 2, "--backend", "reference")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama") / "tiny-F16.gguf"
    return write_llama(path, layers=1, ffn=256, types="F16", context_length=8192)


@pytest.fixture
def out(tmp_path, monkeypatch):
    """In a folder of its own. No test finds the text or the sensitivities of another."""
    for module in ("quantizer.calibrated.sizing", "quantizer.texts.store", "quantizing.ledger"):
        monkeypatch.setattr(f"quantkit.{module}.cache_folder", lambda: tmp_path / "cache")
    (tmp_path / "résultat ici").mkdir()
    return tmp_path / "résultat ici" / "out.gguf"


def provenance(path):
    with open_gguf(path) as file:
        return {key[9:]: value for key, value in file.metadata.items() if key.startswith("quantize.")}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def failing_at(monkeypatch, name):
    """Once. Gives the list of the files that are begun."""
    real, begun = Quantization.run, []

    def run(self, *args):
        begun.append(self.output.path.name)
        if begun[-1] == name and begun.count(name) == 1:
            raise KeyboardInterrupt
        return real(self, *args)

    monkeypatch.setattr(Quantization, "run", run)
    return begun


def test_what_needs_importance_gets_the_models_own_text(llama, out):
    needy = ("--type", "COPY", "--tensor-type", "attn_k=IQ2_XXS")
    dry = run_cli("quantize", llama, "--dry-run", "--type", "IQ2_M", *LITTLE)
    assert ("Estimate: " in dry.stderr, "writes" in dry.stderr, "Would write" in dry.stdout) == (1, 0, 1)
    assert re.search(
        "Estimate: .*The model writes 2", quantize(llama, out, *needy, "-c", 96, *LITTLE[2:]).stderr, re.S
    )
    assert provenance(out) == {
        "tool": f"quantkit {version('quantkit')}",
        "recipe": "COPY --tensor-type attn_k=IQ2_XXS",
        "calibration": "auto (model-written)",
        "effort": "medium",
        "imatrix.dataset": "auto (model-written)",
        "imatrix.chunks_count": 2,
    }
    quantize(out, again := out.with_name("again.gguf"), "--type", "Q8_0", "--pure")
    assert [key for key in provenance(again) if "imatrix" not in key] == ["tool", "recipe"]


def test_options_of_calibration_are_refused_for_a_mix_that_needs_none(llama, out, tmp_path):
    quantize(llama, out, "--type", "Q8_0", "--dry-run", "--save-mix", mix := tmp_path / "mix.json")
    assert "--chunks applies only to --calibration" in refusal(llama, out, "--mix", mix, "--chunks", 2)


def test_a_notice_that_was_held_back_is_still_given_once(caplog):
    with each_notice_once():
        with no_notices():
            logging.getLogger("quantkit").warning("Mind this.")
        for _ in range(2):
            logging.getLogger("quantkit").warning("Mind this.")
    assert caplog.messages == ["Mind this."]


def test_texts_are_mixed_and_python_writes_what_the_command_does(llama, out, tmp_path):
    (text := tmp_path / "mine.txt").write_text("The river rose again. " * 20, encoding="utf-8")
    result = quantize(llama, out, "--calibration", "auto", "--calibration", text, "--effort", "LOW", *LITTLE)
    little = {"chunk_size": 16, "chunks": 2, "backend": "reference"}
    other = out.with_name("other.gguf")
    (model,) = quantkit.quantize_model(llama, other, calibration=["auto", text], effort="low", **little)
    assert (model.paths, model.size, model.path.read_bytes()) == (
        (other,),
        out.stat().st_size,
        out.read_bytes(),
    )
    assert model.types == {name: tensor.type for name, tensor in open_gguf(out).tensors.items()}
    assert list(model.report[:-1]) == result.stdout.splitlines()[:-1]
    assert (provenance(out)["calibration"], provenance(out)["effort"]) == (
        "auto (model-written), mine.txt",
        "low",
    )
    assert tmp_path.name.encode() not in out.read_bytes()


def test_python_takes_every_option_and_refuses_bad_values(llama, out):
    options = {option.name for option in cli.get_command(None, "quantize").params if option.expose_value}
    assert set(inspect.signature(quantkit.quantize_model).parameters) == options
    assert {field.name for field in fields(Request)} == options
    for bad, words in [
        ({"target_size": -1}, "number of 0 or more"),
        ({"target_bpw": float("nan")}, "bits per weight is nan"),
        ({"effort": "max"}, "low, medium, high"),
        ({"calibration": [3]}, "not a path"),
        ({"calibration": "auto", "chunks": 0}, "number of chunks"),
        ({"tensor_type": {"absent": "Q8_0"}}, "matches no"),
    ]:
        with pytest.raises(quantkit.Error, match=words):
            quantkit.quantize_model(llama, out, **bad)


def test_several_files_share_the_measuring_and_survive_an_interruption(llama, out, tmp_path, monkeypatch):
    real, surveys = survey.Survey.run, []
    monkeypatch.setattr(survey.Survey, "run", lambda *args: surveys.append(1) or real(*args))
    begun, folder = failing_at(monkeypatch, "tiny-6.5bpw.gguf"), out.parent
    options = ("--type", "BF16,Q8_0", "--target-size", "0.5M", "--target-bpw", 6.5, *LITTLE)
    options += ("--save-mix", tmp_path / "mix.json")
    stopped = run_cli("quantize", llama, "-o", folder, *options)
    assert (stopped.exit_code, stopped.stdout.count("Wrote "), len(surveys)) == (1, 3, 1)
    (folder / "tiny-BF16.gguf").write_bytes(b"Another file by now.")
    begun[:] = begun[-1:]
    assert quantize(llama, folder, *options).stdout.count("Kept ") == 2
    assert begun[1:] == ["tiny-BF16.gguf", "tiny-6.5bpw.gguf"]
    labels = ["500KB", "6.5bpw", "BF16", "Q8_0"]
    assert names(folder) == [f"tiny-{label}.gguf" for label in labels]
    assert sorted(path.name for path in tmp_path.glob("mix*")) == [f"mix-{label}.json" for label in labels]
    assert not (tmp_path / "cache" / "unfinished").exists()
    for label, alone in (("500KB", ("--target-size", "500K", *LITTLE)), ("Q8_0", ("--type", "Q8_0"))):
        quantize(llama, out, *alone)
        assert out.read_bytes() == (folder / f"tiny-{label}.gguf").read_bytes()


@pytest.mark.parametrize("change", ["nothing", "options", "text", "card", "removal"])
def test_a_finished_file_is_kept_only_if_it_would_be_the_same(change, out, tmp_path, monkeypatch):
    write_checkpoint(folder := tmp_path / "model")
    (text := tmp_path / "mine.txt").write_text("The river rose again. " * 20, encoding="utf-8")
    (extra := folder / "generation_config.json").write_text("{}", encoding="utf-8")
    options, real = (
        ["--type", "Q8_0,F16", "--calibration", text, "--effort", "low", *LITTLE],
        Quantization.run,
    )

    def run(self, *args, **more):
        if self.output.path.name == "out-F16.gguf":
            raise KeyboardInterrupt
        if change == "text":  # it has been read by now
            text.write_text("Another text. " * 20, encoding="utf-8")
        return real(self, *args, **more)

    with monkeypatch.context() as patch:
        patch.setattr(Quantization, "run", run)
        assert run_cli("quantize", folder, "-o", out, *options).stdout.count("Wrote ") == 1
    if change == "card":
        (folder / "README.md").write_text("---\nlicense: mit\n---\n", encoding="utf-8")
    if change == "removal":
        extra.unlink()
    log = quantize(folder, out, *options, *["--pure"] * (change == "options")).stdout
    assert ("Kept " in log) == (change == "nothing")


def test_several_files_share_one_projector_which_has_the_licence(out, tmp_path):
    folder = write_seeing(tmp_path / "Seeing", "gemma3")
    (folder / "README.md").write_text("---\nlicense: mit\n---\n", encoding="utf-8")
    quantize(folder, out.parent, "--type", "F16,Q8_0")
    assert names(out.parent) == ["Seeing-F16.gguf", "Seeing-Q8_0.gguf", projector := "mmproj-Seeing.gguf"]
    assert {open_gguf(path).metadata["general.license"] for path in out.parent.iterdir()} == {"mit"}
    for label in {*RECIPES, "821.5MB", "1GiB", "3.5bpw", "auto"} - {"COPY"}:
        model = f"Seeing-{label}.gguf"
        assert projectors_for(model, [model, "other.gguf", projector]) == [projector], label


def test_every_file_is_checked_before_any_is_begun(llama, out, monkeypatch):
    assert "cannot be made that small" in refusal(llama, out, "--target-size", "500K,1K", *LITTLE)
    for recipes in ("Q8_0", "Q8_0,F16"):
        assert "no such folder" in run_cli("quantize", llama, "-o", f"{out}/", "--type", recipes).stderr
    source = shutil.copy(llama, out.with_name("out-F16.gguf"))
    assert "being read" in refusal(source, out, "--type", "Q8_0,F16")
    usage = shutil.disk_usage(out.parent)._replace(free=llama.stat().st_size + 1000)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: usage)
        assert "No space left" in refusal(llama, out, "--type", "Q8_0,BF16")
    quantize(llama, out, "--type", "q8_0, bf16")
    quantize(source, f"{out.parent}/", "--type", "Q4_0")
    assert names(out.parent) == [f"out-{label}.gguf" for label in ("BF16", "F16", "Q4_0", "Q8_0")]


def test_a_target_needs_only_an_importance_file_even_for_a_model_that_cannot_run(out, tmp_path):
    odd = write_llama(tmp_path / "odd.gguf", layers=1, ffn=256, metadata={"general.architecture": "unheard"})
    assert "--imatrix FILE does not" in refusal(odd, out, "--target-size", "500K")
    quantize(
        odd, out, "--target-size", "500K", "--imatrix", importance_for(odd, tmp_path / "importance.gguf")
    )
    assert 495_000 <= out.stat().st_size <= 500_000
    assert provenance(out)["imatrix.file"] == "importance.gguf"


def test_auto_is_the_largest_size_that_plan_finds_room_for(llama, out):
    def needed(path):
        report = json.loads(run_cli("plan", path, "-c", 8192, "--ram", "1G", "--json").stdout)
        return sum(report["devices"][0][f"{part}_bytes"] for part in ("weight", "kv_cache", "state", "work"))

    options, ram = ("--target-size", "auto", *LITTLE, "-c", 8192), needed(llama) - 700_000
    assert "2 chunk(s) of 16 tokens" in quantize(llama, out, *options, "--ram", ram).stderr
    assert ram - 0.02 * out.stat().st_size < needed(out) <= ram
    assert "does not fit the machine" in refusal(llama, out, *options, "--ram", ram - 700_000)
    roomy = quantize(llama, out, *options[:-1], 512, "--ram", ram)
    assert ("full precision" in roomy.stderr, "Estimate" in roomy.stderr) == (True, False)
    assert {tensor.type for tensor in open_gguf(out).tensors.values()} == {"F16", "F32"}
    assert Request(llama, out, target_size="AUTO", context=32768).tokens_in_chunk == 512


def test_auto_fits_the_gpu_that_is_described_wherever_calibration_runs(llama, out):
    def on_gpu(path, vram):
        machine = ("-c", 64, "-ngl", "all", "--ram", "1G", "--vram", vram)
        return machine, json.loads(run_cli("plan", path, *machine, "--json").stdout)

    gpu = next(one for one in on_gpu(llama, "8G")[1]["devices"] if one["name"] == "cuda:0")
    needed = sum(gpu[f"{part}_bytes"] for part in ("weight", "kv_cache", "state", "work"))
    machine, report = on_gpu(llama, vram := 8 * 10**9 - gpu["capacity_bytes"] + needed - 300_000)
    quantize(llama, out, "--target-size", "auto", "--effort", "low", *LITTLE, *machine)
    assert (report["fits"], on_gpu(out, vram)[1]["fits"], on_gpu(out, vram - 50_000)[1]["fits"]) == (0, 1, 0)
    with_ram = quantize(llama, out, "--target-size", "auto", *LITTLE, *machine[:2], *machine[4:])
    assert "full precision" in with_ram.stderr


def test_auto_keeps_its_size_after_an_interruption_though_free_memory_drifts(llama, out, monkeypatch):
    report = json.loads(run_cli("plan", llama, "-c", 64, "--ram", "1G", "--json").stdout)["devices"][0]
    free = [report["weight_bytes"] + report["kv_cache_bytes"] + report["work_bytes"] - 300_000]
    monkeypatch.setattr("quantkit.evaluate.forecast.host_memory", lambda _: Memory("cpu", free[0]))
    failing_at(monkeypatch, out.name)
    sizes = []
    for _ in range(3):  # interrupted, resumed and anew
        log = run_cli("quantize", llama, "-o", out, "--target-size", "auto", "-c", 64, *LITTLE).stderr
        sizes.append(re.search(r"fits is ([\d,]+) bytes", log)[1])
        free[0] += 10_000
    assert sizes[0] == sizes[1] != sizes[2]


def test_high_effort_keeps_the_types_and_is_refused_before_any_work(llama, out):
    options = ("--type", "Q4_0", "--chunk-size", 16, "--backend", "reference")
    assert "at least 4 chunks" in refusal(llama, out, *options, "--effort", "high", "--chunks", 2)
    assert not (out.parent.parent / "cache").exists()
    usual = out.with_name("usual.gguf")
    (tuning := out.with_name("usual.gguf.resume") / "tuning").mkdir(parents=True)
    (tuning / "untuned.gguf").write_bytes(b"What a killed run left.")
    quantize(llama, usual, *options, "--effort", "medium", "--chunks", 8)
    log = quantize(llama, out, *options, "--effort", "high", "--chunks", 8).stderr
    old, new = (open_gguf(path).tensors for path in (usual, out))
    assert [one.type for one in old.values()] == [one.type for one in new.values()]
    is_changed = any(old[name].data.tobytes() != new[name].data.tobytes() for name in old)
    assert (is_changed, "held-out" in log) == ("Tuned in" in log, True)
    assert (names(out.parent), provenance(out)["effort"]) == (["out.gguf", "usual.gguf"], "high")


def test_the_estimate_follows_the_work_and_the_machine(llama, out, monkeypatch):
    def estimate(*options):
        log = run_cli("quantize", llama, "--dry-run", "--calibration", "auto", *options).stderr
        return {name: int(s) for name, s in re.findall(r"[(,] ?([a-z ]+) (\d+) s", log)}

    monkeypatch.setattr(forecast, "_duration", lambda seconds: f"{seconds * 1e6:.0f} s")
    assert all(estimate("--type", "Q8_0", "--backend", "reference").values())
    monkeypatch.setattr(forecast, "Rates", lambda *_: forecast.Untimed())
    for rate in ("product", "algebra"):
        monkeypatch.setattr(forecast.Untimed, rate, 1e-11)
    one, longer = estimate("--chunks", 8), estimate("--chunks", 16)
    assert longer["writing text"] == pytest.approx(2 * one["writing text"], abs=2)
    assert one["compensating"] < longer["compensating"] < 2 * one["compensating"]
    both = estimate("--chunks", 8, "--type", "Q4_K_M,Q6_K,F16", "--effort", "high")
    assert (both["writing text"], both["tuning"] > 0) == (one["writing text"], True)
    assert both["compensating"] == pytest.approx(2 * one["compensating"], abs=2)


def test_the_estimate_counts_what_is_kept_and_the_temporary_files(tmp_path, monkeypatch):
    def sizes(model, chooses=False):
        """Of memory, disk and cache."""
        measurement = Measurement(
            Texts(["auto"]), Settings(backend="reference", context=256), 8, "medium", None
        )
        trial, plan = (
            measurement.outline(file := open_gguf(model)),
            Quantization(q8_0, Output(tmp_path / "q")),
        )
        planned = plan.lay_out(file)
        disk = planned.size + measurement.scratch_bytes(trial, planned, plan.output.path)
        line = forecast.forecast(measurement, trial, [planned.choices], chooses, disk)
        return list(map(int, re.findall(r"\d+", line)))

    monkeypatch.setattr(forecast, "readable_size", str)
    q8_0 = Selection(RECIPES["Q8_0"])
    deep = write_llama(tmp_path / "deep.gguf", layers=24, width=64, ffn=256, types="F16", context_length=256)
    (_, disk, cache), states = sizes(deep), 25 * 256 * 64 * 4
    assert cache == pytest.approx(deep.stat().st_size * 17 / 32, rel=0.05)
    assert (sizes(deep, chooses=True)[2] - cache, disk > 4 * states) == (8 * states, True)
    monkeypatch.setattr(forecast, "at_once", lambda *_: (1, 0))
    memory = sizes(deep)[0]
    monkeypatch.setattr(forecast, "MOST_KEPT", 0)
    assert memory - sizes(deep)[0] == 8 * 256 * 512 * 4  # the heads together are the widest input


def test_plan_sizes_a_checkpoint_in_a_recipe_that_needs_importance(out, tmp_path):
    write_checkpoint(folder := tmp_path / "model", hidden_size=256, intermediate_size=256)
    report = json.loads(run_cli("plan", f"{folder}:iq3_xxs", "--ram", "1G", "--json").stdout)
    (model,) = quantkit.quantize_model(folder, type="IQ3_XXS", dry_run=True, chunks=1, chunk_size=16)
    values = sum(tensor.size for tensor in quantkit.open(f"{folder}:F32").tensors.values())
    assert report["tensor_bytes"] == round(model.bits_per_weight * values / 8)
    assert "--type IQ3_XXS -o OUT" in run_cli("run", f"{folder}:IQ3_XXS", "-p", "Hi").stderr
