"""Finds the architecture whose checkpoint.py converts a config.json."""

from quantkit.errors import UnsupportedError
from quantkit.models import architectures, part_of
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family


def family_of(config: Settings) -> tuple[str, Family, Settings]:
    """With the GGUF architecture's name, and the language model's settings in full."""
    classes = config.get("architectures", list, None) or [config.get("model_type", str, "unnamed")]
    name = str(classes[0])
    families: list[tuple[str, Family]] = [
        (architecture, family)
        for architecture in architectures("checkpoint")
        for family in part_of(architecture, "checkpoint").FAMILIES
    ]
    for architecture, family in families:
        if name.lower() not in map(str.lower, family.classes + family.model_types):
            continue
        if not family.ships_code and "AutoModelForCausalLM" in config.get("auto_map", dict, {}):
            raise config.unsupported("model code of its own (auto_map)")
        # A model that also sees images keeps its language model's settings apart.
        settings = config.changed(config.section("text_config").values).with_defaults(family.defaults)
        if family.takes(settings):
            return architecture, family, settings
    known = dict.fromkeys(name for _, family in families for name in family.classes)
    raise UnsupportedError(
        f"{config.path} has the architecture {name[:100]!r}; quantkit converts {', '.join(known)}. "
        "Use a GGUF file of this model from its publisher."
    )
