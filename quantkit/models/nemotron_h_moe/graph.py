"""Nemotron 3: Nemotron-H with ungated experts, whose number and width may differ from layer to layer."""

from dataclasses import replace

from quantkit.graph import Ops
from quantkit.models.config import Config
from quantkit.models.feed_forward import SIGMOID, Mixture, read_router
from quantkit.models.nemotron_h.graph import NemotronH


class NemotronHMoe(NemotronH):
    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        config.expect("expert_gating_func", 0, SIGMOID)
        blocks, normalise = len(self.heads), config.flag("expert_weights_norm")
        widths = config.per_layer("expert_feed_forward_length", blocks, [0] * blocks)
        used = config.per_layer("expert_used_count", blocks)
        self._mixtures: dict[int, Mixture] = {}
        for index in filter(self.ffn_widths.__getitem__, range(self.layer_count)):
            router = read_router(config, sigmoid=True, normalise=normalise, used=used[index])
            own = config.file.tensors.get(f"blk.{index}.ffn_gate_inp.weight")
            if own and router.groups == 1 and router.used <= own.shape[0] < router.experts:  # a pruned layer
                router = replace(router, experts=own.shape[0])
            self.mixture = self._mixtures[index] = Mixture(
                router,
                widths[index] or self.ffn_widths[index] // router.used,
                config.count("expert_shared_feed_forward_length"),
                biased=True,
                gated=False,
                latent_width=config.count("moe_latent_size", 0, low=0),
            )

    def mixture_of(self, index: int) -> Mixture | None:
        return self._mixtures.get(index)


GRAPH = NemotronHMoe
