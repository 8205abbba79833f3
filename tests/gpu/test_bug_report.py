"""`doctor --report`, with secrets planted in every text that can reach it."""

import json
import platform
from pathlib import Path

import pytest

from quantkit.errors import DeviceError
from quantkit.evaluate import bug_report
from quantkit.evaluate.redaction import Redactor
from quantkit.kernels import diagnosis
from quantkit.kernels.gpu.choices import Choices
from quantkit.kernels.gpu.matrix import Shape
from quantkit.kernels.proof import Proof
from quantkit.kernels.tuning.cases import Case
from quantkit.kernels.tuning.results import Result, Results
from quantkit.reference.types import type_named
from tests.commands import run_cli
from tests.gpu.emulator import EmulatorMissingError
from tests.gpu.test_doctor import in_process, no_driver  # noqa: F401
from tests.gpu.tuning_cards import GPU, Planted, planted_card

# Most are words of quantkit's source, which would stay if they were not known for what they are.
USER, HOST, VALUE = "lattice", "hopper.ampere", "snapshot drafter"
LEAKS = {
    f"{USER} may not": USER,
    f"on {HOST}": "ampere",
    "on Hopper": "hopper",
    f"it is {VALUE}": "drafter",
    f"/home/{USER}/My vision projector/x.so: gone": "projector",
    r"C:\Users\Jo Mamba\expert router.gguf failed": "router",
    "~/sampling, seeded/x": "seeded",
    "cannot open gemma.gguf": "gemma",
    "Bearer hf_aBcDeFgHiJkLmNoP": "aBcDeF",
    "password=tr0ub4dor": "tr0ub4dor",
    "GPU-8f1e2a3b-0042-4c5d-9e6f-123456789abc": "0042",
    "serial 1324567890123": "1324567",
    "from 10.1.2.3": "10.1.2",
    "to pool@granite.io": "granite",
    "see https://qwen.example/a?key=1": "qwen",
    "für Jürgen 王小明": "rgen",
}
MESSAGE = "; ".join(LEAKS)


@pytest.fixture
def secrets(monkeypatch, tmp_path):
    for name in ("LOGNAME", "USER", "USERNAME"):
        monkeypatch.setenv(name, USER)
    monkeypatch.setenv("SOME_SETTING", VALUE)
    monkeypatch.setenv("QUANTKIT_CACHE", str(tmp_path / USER))
    monkeypatch.setattr(platform, "node", lambda: HOST)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bug_report, "run_apart", lambda work: work())
    monkeypatch.setattr(bug_report, "measured_bandwidth", lambda _: 1e9)
    monkeypatch.setattr(bug_report, "CASES", [Case(Shape(type_named("Q4_0"), 32, 64), 1)])
    monkeypatch.setattr(diagnosis, "_version", lambda _: f"1.2+{USER}")


def clean_report(name="quantkit-report.json"):
    text = Path(name).read_text("utf-8")
    assert not [secret for secret in (*LEAKS.values(), Path.cwd().name) if secret.lower() in text.lower()]
    return {check["backend"]: check for check in json.loads(text)["checks"]}


@pytest.mark.usefixtures("secrets")
def test_secrets_go_and_causes_stay():
    redact = Redactor(["NVIDIA GeForce RTX 3090"])
    assert not [text for text, secret in LEAKS.items() if secret.lower() in redact(text).lower()]
    for text in (
        "Against the CPU, its Q4_K/Q6_K experts failed with CUDA_ERROR_MISALIGNED_ADDRESS in cuLaunchKernel.",
        "cuda:0 (NVIDIA GeForce RTX 3090, capability 8.6) is out of memory: 1,234 MB is needed.",
        "NVRTC 12.9 could not compile gemm(Q4_0, tokens=32) for sm_86. It crashed (SIGSEGV).",
    ):
        assert redact(text) == text
    assert (
        redact("It raised OSError: /a b/c.so: Permission denied.")
        == "It raised OSError: [...]: Permission denied."
    )


@pytest.mark.usefixtures("secrets", "no_driver")
def test_a_report_needs_no_gpu_and_is_written_when_a_check_fails(monkeypatch):
    def fault_of(backend, is_reference):
        if is_reference:
            raise RuntimeError(MESSAGE)

    monkeypatch.setattr(diagnosis, "_fault_of", fault_of)
    result = run_cli("doctor", "--report", "--type", "Q4_0")
    assert (result.exit_code, "Wrote quantkit-report.json" in result.stderr) == (1, True)
    checks = clean_report()
    assert checks["reference"]["detail"].startswith("It raised RuntimeError:")
    assert checks["cuda"]["status"] == "unavailable"
    assert checks["cpu"]["seconds"]["Q4_0 32 x 64, 1 token"] > 0


@pytest.mark.usefixtures("secrets", "in_process")
def test_a_cards_report_has_its_timings_and_not_its_identity(monkeypatch):
    def refuse(*_):
        raise DeviceError(MESSAGE)

    monkeypatch.setattr(diagnosis, "_fault_of", lambda *_: None)
    monkeypatch.setattr(bug_report, "_cpu_seconds", refuse)
    try:
        with planted_card(Planted(fastest="gemv"), 75) as emulation, monkeypatch.context() as patch:
            for module in (diagnosis, bug_report):
                patch.setattr(module, "prove", lambda *_: Proof())
            (case,), gpu = bug_report.CASES, GPU.open_gpu().gpu
            Results(gpu, "cuda").put(case, Result(str(case), 2.0, ((Choices(), 1.0),), 2, (MESSAGE,)))
            assert run_cli("doctor", "--type", "Q4_0", "--report", "mine.json").exit_code == 0
    except EmulatorMissingError as error:
        pytest.skip(str(error))
    checks = clean_report("mine.json")
    assert checks["cuda"]["seconds"]["Q4_0 32 x 64, 1 token"] == pytest.approx(1e-6, rel=0.05)
    assert checks["cuda"]["tuned"][0]["failures"]
    assert checks["cpu"]["timing_error"]
    assert emulation.uuids[0].hex()[:8] not in Path("mine.json").read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "remedy"), [("model.gguf", "a .json file"), ("absent/r.json", "can write to")]
)
def test_a_bad_path_is_refused_before_any_check(monkeypatch, tmp_path, name, remedy):
    monkeypatch.setattr(diagnosis, "diagnose", None)
    assert remedy in run_cli("doctor", "--type", "Q4_0", "--report", tmp_path / name).stderr
