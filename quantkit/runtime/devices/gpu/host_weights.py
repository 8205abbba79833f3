"""The CPU's matrices as a source for a GPU, so that RAM holds no second copy."""

from quantkit.kernels.cpu.compiler.memory import GROUP, round_up
from quantkit.kernels.cpu.compiler.target import current_target
from quantkit.kernels.cpu.tiles import byte_places
from quantkit.kernels.cuda.arrays import on_gpu_type
from quantkit.kernels.cuda.upload import RowOrder
from quantkit.kernels.gpu.gpu import Gpu
from quantkit.kernels.gpu.launch import Buffer
from quantkit.kernels.gpu.matrix import GPU_TYPES, Shape
from quantkit.reference.types import GGMLType
from quantkit.runtime.devices.cpu.device import CpuDevice
from quantkit.runtime.devices.gpu.conveyor import HostMatrix


class HostWeights:
    def __init__(self, cpu: CpuDevice, gpu: Gpu) -> None:
        self.cpu, self._gpu = cpu, gpu
        self._places: dict[GGMLType, Buffer] = {}

    def matrix(self, name: str, count: int) -> HostMatrix:
        """From the CPU's tiles. One that it has recoded, or leaves in the file, comes from the file."""
        held = self.cpu.matrix(name)
        if held.tiled and held.ggml_type in GPU_TYPES:
            kind, target = held.ggml_type, current_target()
            if kind not in self._places:
                self._places[kind] = self._gpu.upload(byte_places(kind, target))
            places, pitch = self._places[kind], kind.row_bytes(round_up(held.columns, GROUP))
            order = RowOrder(pitch, places, target.lanes, places.size // 8)
            return HostMatrix(held.data, Shape(kind, held.rows, held.columns), order)
        weight = self.cpu.weight(name)
        data, kind = on_gpu_type(weight.data, weight.ggml_type)
        shape = Shape(kind, len(data) // count, weight.shape[1])
        return HostMatrix(data.reshape(count, -1), shape, RowOrder(shape.row_bytes))
