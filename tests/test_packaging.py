"""What is installed, what starting up costs, and which way imports point."""

import ast
import graphlib
import importlib.util
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import click
import pytest

from quantkit.cli import cli

CHECKOUT = Path(__file__).resolve().parent.parent
INSTALLED_AS = {"quantkit": "quantkit", "kernels": "quantkit/kernels", "reference": "quantkit/reference"}
HEAVY = {"huggingface_hub", "llvmlite", "numba", "tokenizers", "torch"}

# A part may import from its own row and those below. `quantkit` is the package's own __init__.
LAYERS = [
    {"__main__", "cli", "serve", "torch"},
    {"quantkit", "api", "opening", "quantizing"},
    {"sources", "evaluate"},
    {"quantizer", "convert"},
    {"runtime"},
    {"models", "text", "vision"},
    {"graph"},
    {"kernels", "format"},
    {"reference"},
    {"errors", "files", "forking", "checks", "notices"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def source_files():
    """Map each file's path in the wheel to its path in the checkout."""
    return {
        f"{target}/{path.relative_to(CHECKOUT / folder).as_posix()}": path
        for folder, target in INSTALLED_AS.items()
        for path in (CHECKOUT / folder).rglob("[!.]*")
        if path.is_file() and "__pycache__" not in path.parts
    }


def python(*args, cwd):
    done = subprocess.run([sys.executable, *args], cwd=cwd, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr[-2000:]
    return done


def test_wheel_holds_every_source_file_and_nothing_else(tmp_path):
    # Built from a copy, so that leftovers of earlier builds cannot fill a gap.
    for folder in INSTALLED_AS:
        shutil.copytree(CHECKOUT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, tmp_path)
    python("-c", "from setuptools.build_meta import build_wheel; build_wheel('dist')", cwd=tmp_path)
    (path,) = (tmp_path / "dist").glob("*-py3-none-any.whl")
    with zipfile.ZipFile(path) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == set(source_files())


@pytest.mark.parametrize("command", ["", *cli.list_commands(click.Context(cli))])
def test_help_imports_nothing_heavy(command, tmp_path):
    done = python("-X", "importtime", "-m", "quantkit", *command.split(), "--help", cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert done.stdout.startswith(f"Usage: quantkit {command}")
    assert "click" in imported
    assert not imported & HEAVY


def part_of(module):
    name = [*module.split("."), ""][1]
    is_submodule = name and importlib.util.find_spec(f"quantkit.{name}") and name != "__init__"
    return name if is_submodule else "quantkit"


def imported_modules(path):
    """Imports inside functions and for type checking count too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            modules = [prefix + alias.name for alias in node.names]
            yield from (module for module in modules if module.split(".")[0] == "quantkit")


def test_imports_point_one_way():
    modules = {
        name[:-3].replace("/", "."): path for name, path in source_files().items() if name[-3:] == ".py"
    }
    assert {part_of(module) for module in modules} <= DEPTH.keys(), "give each new part a place in LAYERS"
    upward = {
        f"{module} imports {part}"
        for module, path in modules.items()
        for part in map(part_of, imported_modules(path))
        if DEPTH[part] < DEPTH[part_of(module)]
    }
    assert not upward


def test_no_folders_import_each_other():
    files = {name[:-3].replace("/", "."): path for name, path in source_files().items() if name[-3:] == ".py"}
    packages = {module.rpartition(".")[0] for module in files}

    def folder_of(name):
        """The package's own files belong to several layers, so each counts as a folder."""
        while name not in packages:
            if name.count(".") == 1 and name in files:
                return name
            name = name.rpartition(".")[0]
        return name

    imports = {}
    for module, path in files.items():
        own = folder_of(module.replace("quantkit.__init__", "quantkit"))
        imports.setdefault(own, set()).update(set(map(folder_of, imported_modules(path))) - {own})
    assert list(graphlib.TopologicalSorter(imports).static_order())  # it raises at a cycle


def test_python_started_in_the_checkout_finds_every_subpackage():
    """Without the editable install's mapping, as after a plain `pip install .`."""
    script = (
        "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in repr(f).lower()]\n"
        "import quantkit.kernels.backends as module; print(module.__file__)"
    )
    assert python("-c", script, cwd=CHECKOUT).stdout.strip() == str(CHECKOUT / "kernels" / "backends.py")


def test_the_checkout_does_not_hide_an_installed_package_named_kernels(tmp_path):
    """transformers needs it, and Python looks in the current folder first."""
    (theirs := tmp_path / "kernels" / "__init__.py").parent.mkdir()
    theirs.touch()
    script = "import sys; sys.path.append(sys.argv[1]); import kernels; print(kernels.__file__)"
    assert python("-c", script, tmp_path, cwd=CHECKOUT).stdout.strip() == str(theirs)
