"""Every command in a folder with an awkward name, on a legacy code page, given files full of other paths."""

import json
import os
import subprocess
import sys

import click
import pytest

from quantkit.cli import cli
from tests.convert.checkpoints import edit_json, write_checkpoint
from tests.format.raw import counting, pack
from tests.tiny_models import CHATML

# Runs the commands on its input through the real entry point, and lists each path that they touch.
SESSION = """
import json, os, sys, types
import click.core
from quantkit.cli import main

click.core.os = types.SimpleNamespace(**vars(os) | {"name": "nt"})  # for its treatment of arguments
touched = set()
def note(event, arguments):
    if event == "open" or event.startswith(("os.", "shutil.", "subprocess.")):
        touched.update(os.fsdecode(a) for a in arguments[:2] if isinstance(a, (str, bytes, os.PathLike)))
sys.addaudithook(note)
for sys.argv[1:] in json.load(sys.stdin):
    try:
        main()
    except SystemExit as end:
        assert not end.code, sys.argv
print(json.dumps(sorted(touched)))
"""
LURE = "elsewhere"
PROMPT = "猫 * ~ %PATH% $HOME"
REFERENCE = ["--backend", "reference"]


def commands(folder):
    checkpoint, model, text = folder / "point de contrôle", folder / "modèle 猫.gguf", folder / "texte é.txt"
    importance, rules, template = folder / "poids é.gguf", folder / "règles.yaml", folder / "gabarit é.jinja"
    measuring = ["-f", text, "-c", 16, "--chunks", 1, *REFERENCE]
    return [
        ["convert", checkpoint, "-o", model],
        ["inspect", checkpoint, "--tensors"],
        ["imatrix", model, "-o", importance, *measuring],
        ["quantize", model, "-o", folder / "q é.gguf", "--type", "Q4_0", "--imatrix", importance],
        [
            "edit",
            folder / "q é.gguf",
            "-o",
            folder / "é.gguf",
            "--chat-template",
            template,
            "--shard-size",
            "50K",
        ],
        ["perplexity", model, "--base", folder / "q é.gguf", *measuring],
        ["compare", model, folder / "q é.gguf", *measuring],
        ["pull", checkpoint],
        ["list"],
        ["rm", checkpoint],
        ["plan", model, "--ram", "1GiB", "--placement", rules],
        ["run", model, "-p", "猫", "-n", 2, *REFERENCE],
        ["embed", model, "-f", text, "--pooling", "mean", "--truncate", *REFERENCE],
        ["bench", model, "-p", 2, "-n", 1, "-r", 1, *REFERENCE],
        ["tokenize", model, "-p", PROMPT, "--chat"],
        ["dequant", folder / "names.gguf", "-o", folder / "é 猫.safetensors", *REFERENCE],
        ["edit", folder / "names.gguf", "-o", folder / "noms é.gguf", "--shard-size", "1KiB"],
    ]


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    root = tmp_path_factory.mktemp("paths")
    folder, lures = root / "Mes modèles 模型 [1]", [f"../{LURE}", str(root / LURE), f"..\\{LURE}"]
    checkpoint = folder / "point de contrôle"
    write_checkpoint(checkpoint, _name_or_path=lures[0], name_or_path=lures[1])
    templates = [{"name": name, "template": CHATML} for name in ("default", *lures[:2])]
    files = dict.fromkeys(["tokenizer_file", "vocab_file", "merges_file", "name_or_path"], lures[1])
    edit_json(
        checkpoint / "tokenizer_config.json", chat_template=templates, fast_tokenizer_files=lures, **files
    )
    (folder / "names.gguf").write_bytes(pack([counting(name, 4, 32) for name in lures]))
    (folder / "texte é.txt").write_text("Le chat naïf, 猫. " * 9, "utf-8")
    (folder / "règles.yaml").write_text("# Règles 猫\ngpu-layers: 0", "utf-8")
    (folder / "gabarit é.jinja").write_text("猫" + CHATML, "utf-8")
    done = subprocess.run(
        [sys.executable, "-X", "warn_default_encoding", "-c", SESSION],
        input=json.dumps([list(map(str, command)) for command in commands(folder)]),
        env=os.environ | {"PYTHONIOENCODING": "cp1252", "QUANTKIT_CACHE": str(folder / "caché")},
        cwd=folder,
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    return folder, done


def test_every_command_reads_and_writes_there_in_utf_8(session):
    folder, done = session
    others = {"completion", "doctor", "matrix", "serve", "tune"}  # they take no path, never end or need a GPU
    assert {command[0] for command in commands(folder)} | others >= set(cli.list_commands(click.Context(cli)))
    assert f"Wrote {folder / 'q é.gguf'}" in done.stdout
    assert not [
        line for line in done.stderr.splitlines() if "EncodingWarning" in line and "site-packages" not in line
    ]


def test_a_prompt_arrives_as_it_was_typed(session):
    assert PROMPT in session[1].stdout


def test_no_name_in_a_file_steers_where_a_command_reads_or_writes(session):
    folder, done = session
    touched = json.loads(done.stdout.splitlines()[-1])
    assert str(folder / "names.gguf") in touched
    assert not [path for path in touched if LURE in path]
    assert os.listdir(folder.parent) == [folder.name]
