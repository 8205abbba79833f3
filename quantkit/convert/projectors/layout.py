"""What the projectors' conversions share: the settings, the usual keys, and the taking of tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from gguf import GGUFWriter
from numpy.typing import NDArray

from quantkit.convert.folder import CONFIG, PREPROCESSOR_CONFIG, PROCESSOR_CONFIG
from quantkit.models.mapping.settings import Settings, read_settings

Adjustment = Callable[[NDArray[np.float32]], NDArray[np.float32]]

_FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu", "gelu_new": "gelu", "silu": "silu", "quick_gelu": None}
_MOST_BLOCKS = 1024


@dataclass(frozen=True)
class Taken:
    """A tensor of the mmproj file."""

    source: str
    source_shape: tuple[int, ...]
    shape: tuple[int, ...]
    adjust: Adjustment | None = None


@dataclass
class Layout:
    """A family's `describe` fills it in."""

    config: Settings
    vision: Settings
    processor: Settings
    writer: GGUFWriter = field(default_factory=lambda: GGUFWriter(None, "clip"))
    tensors: dict[str, Taken] = field(default_factory=dict)
    width = text_width = blocks = patch = 0

    @classmethod
    def of(cls, config: Settings, defaults: Mapping[str, object]) -> "Layout":
        older = read_settings(config.path.with_name(PREPROCESSOR_CONFIG), optional=True)
        newer = read_settings(config.path.with_name(PROCESSOR_CONFIG), optional=True)
        processor = newer.section("image_processor") if "image_processor" in newer.values else older
        if not processor.values:
            raise config.damaged(f"{CONFIG} has an image encoder, but there is no {PREPROCESSOR_CONFIG}")
        return cls(config, config.section("vision_config").with_defaults(defaults), processor)

    def add_sizes(self, kind: str, *, width: str, blocks: str, heads: str, inner: int, size: int) -> None:
        """The first three name settings."""
        vision, writer = self.vision, self.writer
        vision.require_neutral({"num_channels": (3,), "in_channels": (3,), "in_chans": (3,)})
        self.width, self.blocks, self.patch = (vision.get(key, int) for key in (width, blocks, "patch_size"))
        if self.blocks > _MOST_BLOCKS:
            raise vision.damaged(f"it claims {self.blocks:,} layers")
        writer.add_bool("clip.has_vision_encoder", True)
        writer.add_string("clip.projector_type", kind)
        self.add(projection_dim=self.text_width, image_size=size, patch_size=self.patch)
        self.add(embedding_length=self.width, feed_forward_length=inner, block_count=self.blocks)
        self.add(**{"attention.head_count": vision.get(heads, int)})

    def add(self, **counts: int) -> None:
        for key, count in counts.items():
            self.writer.add_uint32(f"clip.vision.{key}", count)

    def add_arithmetic(self, activation_key: str, epsilon: float) -> None:
        self.vision.require_neutral({activation_key: tuple(_ACTIVATIONS)})
        if activation := _ACTIVATIONS[self.vision.get(activation_key, str)]:
            self.writer.add_bool(f"clip.use_{activation}", True)
        self.writer.add_float32("clip.vision.attention.layer_norm_epsilon", epsilon)

    def add_colours(self, mean: list[float], deviation: list[float], resampling: str) -> None:
        """The arguments are the processor's own defaults."""
        processor = self.processor
        processor.require_neutral({"do_resize": (True,), "do_rescale": (True,), "resample": tuple(_FILTERS)})
        if abs(processor.get("rescale_factor", float, 1 / 255) * 255 - 1) > 1e-4:
            raise processor.unsupported("a rescale_factor other than 1/255")
        normalizes = processor.get("do_normalize", bool, any(mean))
        for key, usual, neutral in (("image_mean", mean, 0.0), ("image_std", deviation, 1.0)):
            values = processor.get(key, list, usual) if normalizes else [neutral] * 3
            if len(values) != 3 or not all(type(one) in (int, float) and abs(one) < 1e9 for one in values):
                raise processor.damaged(f"{key!r} should be three numbers")
            self.writer.add_array(f"clip.vision.{key}", list(map(float, values)))
        if (stated := _FILTERS.get(processor.values.get("resample", 0), resampling)) != resampling:
            self.writer.add_string("clip.vision.image_resize_algo", stated)

    def require_rope(self, base: float) -> None:
        """No key could hold another."""
        for settings in (self.vision, self.vision.section("rope_parameters")):
            settings.require_neutral({"rope_theta": (base,), "rope_type": ("axial", "default")})

    def take(self, name: str, source: str, *shape: int, adjust: Adjustment | None = None) -> None:
        """`adjust` may only pick values or reorder them."""
        result = adjust(np.broadcast_to(np.float32(0), shape)).shape if adjust else shape
        self.tensors[name] = Taken(source, shape, result, adjust)

    def module(self, name: str, source: str, *shape: int, bias: bool = True) -> None:
        self.take(f"{name}.weight", f"{source}.weight", *shape)
        if bias:
            self.take(f"{name}.bias", f"{source}.bias", shape[0])
