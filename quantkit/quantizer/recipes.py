"""A recipe is a base type, and rules that give some matrices another. The mixes are llama-quantize's."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from quantkit.errors import UnsupportedError
from quantkit.quantizer.roles import Place, Role
from quantkit.reference.types import GGMLType, type_named

Condition = Callable[[Place], bool]


@dataclass(frozen=True)
class Rule:
    role: Role | None
    """None for any."""
    type_name: str
    conditions: tuple[Condition, ...]
    replaces: tuple[str, ...] = ()
    """If given, it applies only to what the rules before it left in one of these types."""


@dataclass(frozen=True)
class Recipe:
    name: str
    file_type: int | None
    """For `general.file_type`. With `base`, None in the recipe that changes nothing."""
    base: GGMLType | None
    rules: tuple[Rule, ...] = ()
    """The last that applies wins."""

    def type_at(self, place: Place) -> GGMLType | None:
        chosen = self.base
        for rule in self.rules:
            is_reached = not rule.replaces or (chosen and chosen.name in rule.replaces)
            if rule.role in (None, place.role) and is_reached and all(met(place) for met in rule.conditions):
                chosen = type_named(rule.type_name)
        return chosen

    def needs_importance_for(self, ggml_type: GGMLType) -> bool:
        """Whether the type is too coarse to use blindly, for a matrix inside the blocks."""
        return ggml_type.name in _COARSE_TYPES or (self.name, ggml_type.name) == ("Q2_K_S", "Q2_K")

    @property
    def needs_importance(self) -> bool:
        types = [self.base, *(type_named(rule.type_name) for rule in self.rules)]
        return any(ggml_type and self.needs_importance_for(ggml_type) for ggml_type in types)


_COARSE_TYPES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS")


def _early(place: Place) -> bool:
    return place.layer < place.layers // 8


def _earliest(place: Place) -> bool:
    return place.layer < place.layers // 16


def _early_by_rank(place: Place) -> bool:
    return place.rank < place.layers // 8


def _middle(place: Place) -> bool:
    return place.layers // 8 <= place.layer < 7 * place.layers // 8


def _favoured(place: Place) -> bool:
    """The first and last eighths, and every third layer between."""
    return not _middle(place) or (place.layer - place.layers // 8) % 3 == 2


def _first(count: int) -> Condition:
    return lambda place: place.rank < count


def _widely_shared(place: Place) -> bool:
    """Values that serve many heads are few, so more bits cost little."""
    return place.model.heads_per_kv_head >= 4


def _four_experts_or_more(place: Place) -> bool:
    return place.model.experts >= 4


def _eight_experts(place: Place) -> bool:
    return place.model.experts == 8


def _falcon(place: Place) -> bool:
    return place.model.architecture == "falcon"


def _seventy_billion(place: Place) -> bool:
    model = place.model
    if model.architecture == "llama":
        return model.blocks == 80 and model.heads_per_kv_head != 1
    return model.blocks == {"qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}.get(model.architecture)


def _measured(place: Place) -> bool:
    return place.has_importance


def _named(pattern: str, architecture: str | None = None) -> Condition:
    return lambda place: (
        architecture in (None, place.model.architecture) and bool(re.search(pattern, place.name))
    )


def _not(condition: Condition) -> Condition:
    return lambda place: not condition(place)


def _rules_for(role: Role | None) -> Callable[..., Rule]:
    return lambda type_name, *conditions, replaces=(): Rule(role, type_name, conditions, replaces)


_any, _embedding, _head = map(_rules_for, (None, Role.EMBEDDING, Role.HEAD))
_query, _key, _value, _out = map(_rules_for, (Role.QUERY, Role.KEY, Role.VALUE, Role.ATTENTION_OUTPUT))
_up, _gate, _down = map(_rules_for, (Role.UP, Role.GATE, Role.DOWN))

_ALWAYS = (
    _head("Q8_0", _falcon),
    _any("Q8_0", _named(r"attn_q_[ab]|nextn\.eh_proj", "glm5-next")),
    _any("Q8_0", _named(r"ffn_latent|attn_gate\.weight", "muse-spark")),
)
_OUT_OF_EIGHT = _out("Q5_K", _eight_experts, _not(_falcon))
_NOT_EIGHT = (_not(_eight_experts), _not(_falcon))


def _mix(name: str, file_type: int, base: str, *rules: Rule, head: str = "Q6_K") -> Recipe:
    small_next_to_the_rest = (
        _value("Q5_K", _seventy_billion, replaces=("Q3_K", "Q4_K")),
        _value("Q8_0", _eight_experts),
        _key("Q8_0", _eight_experts),
    )
    return Recipe(name, file_type, type_named(base), (_head(head), *rules, *small_next_to_the_rest, *_ALWAYS))


def _tiny_mix(name: str, file_type: int, base: str, *, better: str, out: str) -> Recipe:
    rules = (
        _head("Q5_K"),
        _embedding(better),
        _down(better, _early_by_rank),
        _value(better),
        _value("Q4_K", _widely_shared),
        _value("Q4_K", _four_experts_or_more),
        _key("Q4_K", _eight_experts),
        _out(out),
        _out("Q5_K", _eight_experts),
    )
    return Recipe(name, file_type, type_named(base), (*rules, *_ALWAYS))


_IQ4_RULES = (_value("Q5_K", _widely_shared), _down("Q5_K", _early, _not(_measured)), _OUT_OF_EIGHT)
_RECIPES = (
    Recipe("F32", 0, type_named("F32")),
    Recipe("F16", 1, type_named("F16")),
    Recipe("BF16", 32, type_named("BF16")),
    _mix("Q8_0", 7, "Q8_0", head="Q8_0"),
    _mix("Q6_K", 18, "Q6_K"),
    _mix("Q5_1", 9, "Q5_1"),
    _mix("Q5_K_M", 17, "Q5_K", _value("Q6_K", _favoured), _down("Q6_K", _favoured)),
    _mix("Q5_K_S", 16, "Q5_K"),
    _mix("Q5_0", 8, "Q5_0", _down("Q5_1", _early, _measured)),
    _mix("Q4_1", 3, "Q4_1"),
    _mix(
        "Q4_K_M",
        15,
        "Q4_K",
        _value("Q6_K", _favoured),
        _down("Q6_K", _favoured),
        _down("Q5_K", _favoured, _falcon, _not(_earliest)),
        _OUT_OF_EIGHT,
    ),
    _mix(
        "Q4_K_S", 14, "Q4_K", _value("Q5_K", _first(4)), _down("Q5_K", _early, _not(_falcon)), _OUT_OF_EIGHT
    ),
    _mix("Q4_0", 2, "Q4_0", _down("Q4_1", _early, _measured)),
    _mix("IQ4_NL", 25, "IQ4_NL", *_IQ4_RULES),
    _mix("IQ4_XS", 30, "IQ4_XS", *_IQ4_RULES),
    Recipe("MXFP4_MOE", 38, type_named("MXFP4"), (_any("Q8_0", _not(_named(r"_(ch)?exps\."))),)),
    _mix(
        "Q3_K_L",
        13,
        "Q3_K",
        _value("Q5_K"),
        _down("Q5_K"),
        _down("Q4_K", _falcon),
        _out("Q5_K", *_NOT_EIGHT),
        _out("Q4_K", _falcon),
    ),
    _mix(
        "Q3_K_M",
        12,
        "Q3_K",
        _value("Q4_K"),
        _value("Q5_K", _first(2)),
        _down("Q4_K"),
        _down("Q3_K", _falcon, _not(_favoured)),
        _down("Q5_K", _earliest),
        _out("Q4_K", *_NOT_EIGHT),
        _OUT_OF_EIGHT,
    ),
    _mix("Q3_K_S", 11, "Q3_K", _OUT_OF_EIGHT),
    _mix(
        "IQ3_M",
        27,
        "IQ3_S",
        _value("Q4_K"),
        _down("Q4_K", _early),
        _down("Q4_K", _favoured, _eight_experts),
        _out("Q4_K", *_NOT_EIGHT),
        _OUT_OF_EIGHT,
    ),
    _mix("IQ3_S", 26, "IQ3_S", _value("Q4_K", _widely_shared), _OUT_OF_EIGHT),
    _mix(
        "IQ3_XS",
        22,
        "IQ3_S",
        _query("IQ3_XXS"),
        _key("IQ3_XXS"),
        _value("Q4_K", _widely_shared),
        _gate("IQ3_XXS", _middle),
        _up("IQ3_XXS", _middle),
        _OUT_OF_EIGHT,
    ),
    _mix(
        "IQ3_XXS",
        23,
        "IQ3_XXS",
        _embedding("IQ3_S"),
        _query("IQ2_S"),
        _key("IQ2_S"),
        _value("IQ3_S", _not(_measured)),
        _value("Q4_K", _widely_shared),
        _down("Q3_K", _not(_measured)),
        _down("Q4_K", _not(_measured), _early),
        _out("IQ3_S", *_NOT_EIGHT),
        _OUT_OF_EIGHT,
        head="Q5_K",
    ),
    _mix(
        "Q2_K",
        10,
        "Q2_K",
        _value("Q3_K"),
        _value("Q4_K", _widely_shared),
        _down("Q3_K"),
        _out("Q3_K", *_NOT_EIGHT),
        _OUT_OF_EIGHT,
    ),
    _mix("Q2_K_S", 21, "Q2_K", _value("Q4_K", _widely_shared), _down("Q4_K", _early)),
    _tiny_mix("IQ2_M", 29, "IQ2_S", better="IQ3_S", out="IQ3_S"),
    _tiny_mix("IQ2_S", 28, "IQ2_XS", better="IQ3_S", out="IQ3_S"),
    _tiny_mix("IQ2_XS", 20, "IQ2_XS", better="Q2_K", out="IQ2_XS"),
    _tiny_mix("IQ2_XXS", 19, "IQ2_XXS", better="Q2_K", out="IQ2_XXS"),
    _tiny_mix("IQ1_M", 31, "IQ1_M", better="Q2_K", out="IQ2_XXS"),
    _tiny_mix("IQ1_S", 24, "IQ1_S", better="Q2_K", out="IQ2_XXS"),
    _mix("Q2_0", 41, "Q2_0", _embedding("Q4_K")),
    _mix("TQ2_0", 37, "TQ2_0", _embedding("Q4_K")),
    _mix("TQ1_0", 36, "TQ1_0", _embedding("Q4_K")),
    _mix("Q1_0", 40, "Q1_0"),
    Recipe("F8_E4M3", 42, type_named("F8_E4M3"), (_head("Q8_0"),)),
    Recipe("COPY", None, None),
)
RECIPES = {recipe.name: recipe for recipe in _RECIPES}
ALIASES = {name: f"{name}_M" for name in ("Q3_K", "Q4_K", "Q5_K")}
PLAIN_RECIPES = tuple(recipe.name for recipe in _RECIPES if recipe.base and not recipe.needs_importance)
"""Those that a checkpoint alone is enough for."""


def find_recipe(name: str) -> Recipe | None:
    return RECIPES.get(ALIASES.get(name.upper(), name.upper()))


def recipe_named(name: str) -> Recipe:
    if recipe := find_recipe(name):
        return recipe
    raise UnsupportedError(f"{name!r} is not a recipe that quantkit knows. Use one of: {', '.join(RECIPES)}.")


def is_plain_recipe(name: str) -> bool:
    return (recipe := find_recipe(name)) is not None and recipe.name in PLAIN_RECIPES


def plain_recipe_named(name: str) -> Recipe:
    recipe = find_recipe(name)
    if recipe and recipe.name in PLAIN_RECIPES:
        return recipe
    if recipe and recipe.needs_importance:
        raise UnsupportedError(
            f"{recipe.name} needs importance weights. Make the file with `quantkit quantize MODEL --type "
            f"{recipe.name} -o OUT`, which measures them on text that the model writes, or on --calibration."
        )
    raise UnsupportedError(
        f"quantkit cannot encode a checkpoint as {name!r}. Use one of {', '.join(PLAIN_RECIPES)}, "
        "or a GGUF file that is already in that type."
    )
