"""GLM-4 0414 and GLM-Z1: norms after each branch too, and one matrix for gate and up."""

from quantkit.graph import Ops
from quantkit.models.config import Config
from quantkit.models.decoder import Decoder
from quantkit.models.positions import sections_of, with_axes


class Glm4(Decoder):
    post_norms = True
    fused_gate = True

    def __init__(self, config: Config, ops: Ops) -> None:
        self.neox = bool(sections_of(config))  # conversion reorders the rows of a model that also sees images
        super().__init__(config, ops)
        self.rope = with_axes(config, self.rope, interleaved=False)


GRAPH = Glm4
