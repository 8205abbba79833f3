"""Nemotron 3: Nemotron-H with ungated experts, whose number and width may differ from layer to layer."""

from dataclasses import replace

from quantkit.graph import Ops, Router
from quantkit.models.config import Config
from quantkit.models.feed_forward import SIGMOID, Mixture, read_router
from quantkit.models.nemotron_h.graph import NemotronH


def _pruned(config: Config, router: Router, index: int) -> Router:
    """Only its tensors show that a layer has fewer experts."""
    names = (f"blk.{index}.ffn_gate_inp.weight", f"blk.{index}.exp_probs_b.bias")
    counts = [tensor.shape[0] for tensor in map(config.file.tensors.get, names) if tensor and tensor.shape]
    if router.groups == 1 and len(set(counts)) == 1 and router.used <= counts[0] < router.experts:
        return replace(router, experts=counts[0])
    return router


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
            self.mixture = self._mixtures[index] = Mixture(
                _pruned(config, router, index),
                widths[index] or self.ffn_widths[index] // router.used,
                config.count("expert_shared_feed_forward_length"),
                biased=True,
                gated=False,
                latent_width=config.count("moe_latent_size", 0, low=0),
            )

    def mixture_of(self, index: int) -> Mixture | None:
        return self._mixtures.get(index)


GRAPH = NemotronHMoe
