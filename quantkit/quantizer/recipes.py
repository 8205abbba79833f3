"""A recipe gives each tensor of a model its type."""

from dataclasses import dataclass

from quantkit.errors import UnsupportedError
from quantkit.reference.types import GGMLType, type_named


@dataclass(frozen=True)
class Recipe:
    name: str
    matrices: GGMLType
    output: GGMLType
    """For the matrix that makes the logits, which suffers most from coarse steps."""
    file_type: str
    """The member of gguf.LlamaFileType."""

    def wanted_type(self, shape: tuple[int, ...], is_output: bool) -> GGMLType:
        if len(shape) < 2:
            return type_named("F32")  # ggml has no kernels for norms and biases of other types
        return self.output if is_output else self.matrices


RECIPES = {
    name: Recipe(name, type_named(name), type_named(output), file_type)
    for name, output, file_type in [
        ("F32", "F32", "ALL_F32"),
        ("F16", "F16", "MOSTLY_F16"),
        ("BF16", "BF16", "MOSTLY_BF16"),
        ("Q8_0", "Q8_0", "MOSTLY_Q8_0"),
        ("Q4_0", "Q8_0", "MOSTLY_Q4_0"),
    ]
}


def recipe_named(name: str) -> Recipe:
    if recipe := RECIPES.get(name.upper()):
        return recipe
    raise UnsupportedError(
        f"quantkit cannot encode a model as {name!r}. Use one of {', '.join(RECIPES)}, "
        "or a GGUF file that is already in that type."
    )


def fitting_type(wanted: GGMLType, columns: int) -> GGMLType:
    return type_named("F16") if columns % wanted.block_size else wanted
