"""python -m fuzz.parsers TARGET --runs N [--engine hypothesis]. Exits 1 if any input shows a fault."""

import argparse
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from fuzz.trials import Trials

# Tracing costs time, so only the code that reads each kind of input guides the search.
_GUIDES = {
    "header": ["format.header", "format.values", "format.placement", "format.reader"],
    "importance": ["quantizer.importance", "quantizer.importance_files"],
    "rules": ["runtime.rules", "runtime.rules_file", "format.name_pattern"],
    "safetensors": ["convert.weights"],
}


def _with_atheris(name: str, trials: Trials, runs: int, seed: int, work: Path) -> None:
    import atheris

    from fuzz.seeds import SEEDS, WORDS

    for module in (sys.modules[f"quantkit.{guide}"] for guide in _GUIDES[name]):
        own = [one for one in vars(module).values() if getattr(one, "__module__", None) == module.__name__]
        for item in [
            *own,
            *(member for one in own if isinstance(one, type) for member in vars(one).values()),
        ]:
            if hasattr(item, "__code__"):
                atheris.instrument_func(item)
    (corpus := work / "corpus").mkdir()
    for index, data in enumerate(SEEDS[name]):
        (corpus / f"seed-{index}").write_bytes(data)
    spelled = ("".join(f"\\x{byte:02x}" for byte in word) for word in WORDS[name])
    (work / "words").write_text("".join(f'"{word}"\n' for word in spelled), encoding="ascii")

    def run(data: bytes) -> None:
        trials.run(data)
        if trials.outcomes.total() == runs:
            _finish(trials, work)  # libFuzzer never returns
        if trials.outcomes.total() % 100_000 == 0:
            print(trials.summary(), flush=True)

    def mutate(data: bytes, most: int, number: int) -> bytes:
        """Inserting or removing a byte spoils all that follows it, so most changes keep the length."""
        rng = random.Random(number)
        if rng.random() < 0.3:
            return bytes(atheris.Mutate(data, most))
        if rng.random() < 0.3:  # most of the corpus is refused early
            data = rng.choice(SEEDS[name])
        patch = rng.choice([rng.randbytes(1), bytes([rng.randrange(48)]), rng.choice(WORDS[name])])
        start = rng.randrange(len(data) + 1)
        return (data[:start] + patch + data[start + len(patch) :])[:most]

    # Its own timeout goes by the wall clock, and so by how busy the machine is.
    flags = [f"-seed={seed}", f"-dict={work / 'words'}", "-max_len=1024", "-timeout=86400", "-verbosity=0"]
    atheris.Setup([sys.argv[0], *flags, str(corpus)], run, custom_mutator=mutate)
    atheris.Fuzz()


def _with_hypothesis(name: str, trials: Trials, runs: int, seed: int, work: Path) -> None:
    import hypothesis

    from fuzz.strategies import STRATEGIES

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=runs, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(STRATEGIES[name]())
    def run(data: bytes) -> None:
        trials.run(data)

    run()


def _finish(trials: Trials, work: Path) -> NoReturn:
    shutil.rmtree(work)
    print(
        trials.summary(),
        *(f"{count:,} x {kind}" for kind, count in trials.faults.items()),
        sep="\n",
        flush=True,
    )
    os._exit(bool(trials.faults))


def main() -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # each thread's buffers would count against the cap
    from fuzz.strategies import STRATEGIES
    from fuzz.targets import TARGETS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument(
        "--engine", choices=["atheris", "hypothesis"], help="default: atheris, where it applies"
    )
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--findings", type=Path, default=Path("build/findings"), help="gets the faulty inputs"
    )
    options = parser.parse_args()
    engine = options.engine or ("atheris" if options.target in _GUIDES else "hypothesis")
    if options.target not in (suited := _GUIDES if engine == "atheris" else STRATEGIES):
        parser.error(f"{engine} has no inputs for {options.target}. Choose from {', '.join(suited)}.")
    work = Path(tempfile.mkdtemp(prefix="quantkit-fuzz-"))
    (work / "scratch").mkdir()
    trials = Trials(TARGETS[options.target], work / "scratch", options.findings / options.target)
    fuzz = _with_atheris if engine == "atheris" else _with_hypothesis
    fuzz(options.target, trials, options.runs, options.seed, work)
    _finish(trials, work)


if __name__ == "__main__":
    main()
