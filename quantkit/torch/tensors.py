"""A file's tensors under the names that they have when none are fused."""

from typing import Any

from numpy.typing import NDArray

from quantkit.format import GGUFFile, Tensor
from quantkit.models.decoder import Decoder
from quantkit.models.mapping.fused import fusions_of
from quantkit.reference.decode import decode

_WHOLE = slice(None)


class Tensors:
    def __init__(self, file: GGUFFile, decoder: Decoder) -> None:
        self._places: dict[str, tuple[Tensor, slice]] = {}
        for index in range(decoder.layer_count):
            for fused, parts in fusions_of(decoder, index).items():
                for suffix in ("weight", "bias"):
                    if tensor := file.tensors.get(f"blk.{index}.{fused}.{suffix}"):
                        self._places |= {
                            f"blk.{index}.{part}.{suffix}": (tensor, rows) for part, rows in parts.items()
                        }
        self._places |= {name: (tensor, _WHOLE) for name, tensor in file.tensors.items()}
        self.used: set[str] = set()
        """The file's own names."""

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def packed(self, name: str) -> tuple[NDArray[Any], str]:
        """A copy of the bytes of a matrix or a stack, and their type."""
        tensor, rows = self._take(name)
        data = tensor.data.reshape(*tensor.shape[:-1] or (1,), -1)[..., rows, :].copy()
        tensor.release()
        return data, tensor.type

    def values(self, name: str) -> NDArray[Any]:
        tensor, rows = self._take(name)
        return decode(tensor.data, tensor.ggml_type)[rows]

    def _take(self, name: str) -> tuple[Tensor, slice]:
        self.used.add(self._places[name][0].name)
        return self._places[name]
