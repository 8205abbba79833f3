"""Stands in for llama-cpp-python's build backend, which even `pip download` would install and run."""

import shutil
from pathlib import Path


def prepare_metadata_for_build_wheel(metadata_directory, config_settings=None):
    (folder := Path(metadata_directory, "llama_cpp_python.dist-info")).mkdir()
    shutil.copy("PKG-INFO", folder / "METADATA")
    return folder.name
