"""Reading and writing GGUF files."""

from quantkit.format.impostors import refuse_impostor
from quantkit.format.reader import GGUFFile, open_gguf
from quantkit.format.tensor import Tensor
from quantkit.format.writer import TensorSource, write_gguf

__all__ = ["GGUFFile", "Tensor", "TensorSource", "open_gguf", "refuse_impostor", "write_gguf"]
