"""An engine's projector: makes tokens of an image at once, and loads the encoder when a step needs it."""

import logging
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from quantkit.errors import ArgumentError, DeviceError, UnsupportedError
from quantkit.graph.recording import Architecture
from quantkit.kernels.backends import Choice
from quantkit.runtime.cache.runner import Runner
from quantkit.runtime.cache.step import PAGE, pages_for
from quantkit.runtime.devices.device import Floats
from quantkit.runtime.image_encoder import Encoder, encoder_bytes
from quantkit.runtime.images.steps import ImageRunner, WithImages
from quantkit.runtime.images.tokens import Tile, Tiles
from quantkit.runtime.loading import new_device
from quantkit.runtime.options.rules import CPU
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.placement.layout import Placement
from quantkit.text.images import ImagePart
from quantkit.vision.projector import Projector

_LOG = logging.getLogger("quantkit")


class Vision:
    def __init__(self, projector: Projector, settings: Settings, context: int) -> None:
        self.projector, self._settings = projector, settings
        least, asked = projector.least_tokens(), settings.image_max_tokens
        if asked is not None and asked < least:
            raise ArgumentError(
                f"An image takes at least {least} tokens with {projector.file.path}. "
                "Raise --image-max-tokens."
            )
        self._most_tokens = max(
            min(asked, context) if asked else min(projector.usual_tokens, context // 2), least
        )
        self.tile_tokens = projector.tile_tokens(self._most_tokens)
        beside_replies = pages_for(self.tile_tokens + settings.parallel - 1) * PAGE
        self.least_rows = beside_replies if projector.attends_both_ways else 0
        """A step must hold so many, for it cannot end within a tile whose tokens see each other."""
        self._tiles, self._home = Tiles(_identity(projector.file.path)), CPU

    def part(self, picture: Image.Image) -> ImagePart:
        """Any thread may call it."""
        texts, tiles = self.projector.cut(picture, self._most_tokens)
        arrays = map(np.asarray, tiles)
        runs = [self._tiles.tokens(Tile(pixels, self.projector.grid(pixels))) for pixels in arrays]
        return ImagePart(self.projector.placeholder, self.projector.inline, texts, runs)

    @cached_property
    def host_bytes(self) -> int:
        """What the encoder takes on the CPU, where it can always fall back to."""
        return encoder_bytes(self.projector, self.tile_tokens, on_gpu=False)

    def home_in(self, layout: Placement) -> tuple[str, int]:
        """Its device, and its bytes there. It takes no room on a GPU from the model, which text needs too."""
        for device in (device for device in layout.used if device != CPU):
            with suppress(UnsupportedError):
                size = encoder_bytes(self.projector, self.tile_tokens, on_gpu=True)
                if size <= -layout.shares[device].excess:
                    return device, size
        return CPU, self.host_bytes

    def settle(self, layout: Placement) -> None:
        self._home, _ = self.home_in(layout)

    def into(self, decoder: Architecture) -> Architecture:
        return WithImages(decoder, self.projector)

    def around(self, runner: Runner) -> Runner:
        return ImageRunner(runner, self.projector, self._tiles.living, self._vectors)

    def _vectors(self, tile: Tile) -> Floats:
        return self._encoder.vectors(tile)

    @cached_property
    def _encoder(self) -> Encoder:
        if self._home != CPU:
            try:
                return self._encoder_on(self._settings.choice_for(self._home))
            except (DeviceError, UnsupportedError) as error:  # another program took the memory meanwhile
                _LOG.warning("Encoding images on the CPU. %s", str(error))
        return self._encoder_on(self._settings.choice_for(CPU))

    def _encoder_on(self, choice: Choice) -> Encoder:
        return Encoder(
            self.projector,
            self.tile_tokens,
            lambda weights, capacity: new_device(choice, weights, capacity, self._settings, (), ()),
        )


def _identity(path: Path) -> bytes:
    """Prefixes on disk outlive the process, and must not be taken for another projector's."""
    with suppress(OSError):  # only its headers are at hand
        status = path.stat()
        return repr((str(path.resolve()), status.st_size, status.st_mtime_ns)).encode()
    return b""
