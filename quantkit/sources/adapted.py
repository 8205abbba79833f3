"""A model with its adapters. Without any, nothing of conversion is imported."""

from quantkit.format import GGUFFile
from quantkit.runtime.options.settings import Settings


def adapted(file: GGUFFile, settings: Settings) -> GGUFFile:
    if not settings.adapters:
        return file
    from quantkit.convert.applying import with_adapters

    return with_adapters(file, settings.adapters)
