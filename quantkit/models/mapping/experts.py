"""Mixtures of experts: their counts, their routing and their tensors."""

from dataclasses import dataclass

from gguf import MODEL_TENSOR, ExpertGatingFuncType, GGUFWriter

from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import EXPERT, Part, Presence, Slot, Slots

_GATING = {"softmax": ExpertGatingFuncType.SOFTMAX, "sigmoid": ExpertGatingFuncType.SIGMOID}


@dataclass(frozen=True)
class Experts:
    count: int
    used: int
    width: int
    hidden: int

    def routed(self, module: str = "mlp", names: str = "gate_proj up_proj down_proj") -> Slots:
        """One tensor for each expert, as publishers save them, or stacked, as transformers holds them."""
        gate, up, down = (f"{module}.experts.{EXPERT}.{name}.weight" for name in names.split())
        modules = (module, "mlp")
        return self.stacked(
            tuple(f"{each}.gate.weight" for each in modules),
            tuple(f"{each}.experts.gate_up_proj" for each in modules),
            (down, *(f"{each}.experts.down_proj" for each in modules)),
            (gate,),
            (up,),
        )

    def stacked(
        self,
        router: tuple[str, ...],
        gate_and_up: tuple[str, ...],
        down: tuple[str, ...],
        gate: tuple[str, ...] = (),
        up: tuple[str, ...] = (),
    ) -> Slots:
        """Each argument has the names that checkpoints give that tensor."""
        inward, both = (self.count, self.hidden, self.width), (self.count, 2 * self.hidden, self.width)
        return {
            MODEL_TENSOR.FFN_GATE_INP: Slot((self.count, self.width), router),
            MODEL_TENSOR.FFN_GATE_EXP: Slot(inward, (*gate, *(Part(name, both, 0) for name in gate_and_up))),
            MODEL_TENSOR.FFN_UP_EXP: Slot(
                inward, (*up, *(Part(name, both, self.hidden) for name in gate_and_up))
            ),
            MODEL_TENSOR.FFN_DOWN_EXP: Slot((self.count, self.width, self.hidden), down),
        }

    def shared(self, hidden: int, module: str = "mlp.shared_experts") -> Slots:
        return {
            MODEL_TENSOR.FFN_GATE_SHEXP: Slot((hidden, self.width), f"{module}.gate_proj.weight"),
            MODEL_TENSOR.FFN_UP_SHEXP: Slot((hidden, self.width), f"{module}.up_proj.weight"),
            MODEL_TENSOR.FFN_DOWN_SHEXP: Slot((self.width, hidden), f"{module}.down_proj.weight"),
        }

    def choice_bias(self, name: str, presence: Presence) -> Slots:
        return {MODEL_TENSOR.FFN_EXP_PROBS_B: Slot((self.count,), name, suffix="bias", presence=presence)}


def add_experts(config: Settings, writer: GGUFWriter, count_key: str, hidden_key: str) -> Experts:
    # transformers saves the count under either name.
    count = config.get("num_local_experts", int, None) or config.get(count_key, int)
    used = config.get("num_experts_per_tok", int)
    if used > count:
        raise config.damaged(f"a token cannot use {used} of {count} experts")
    writer.add_expert_count(count)
    writer.add_expert_used_count(used)
    hidden = config.get(hidden_key, int)
    if hidden_key != "intermediate_size":
        writer.add_expert_feed_forward_length(hidden)
    return Experts(count, used, config.get("hidden_size", int), hidden)


def add_routing(
    config: Settings, writer: GGUFWriter, experts: Experts, gating_key: str, grouped: bool = True
) -> None:
    """The keys of the architectures whose routing is not fixed."""
    gating = config.get(gating_key, str).lower()
    if gating not in _GATING:
        raise config.unsupported(f"{gating_key} = {gating[:40]!r}")
    writer.add_expert_gating_func(_GATING[gating])
    add_choice(config, writer, experts, grouped)
    writer.add_leading_dense_block_count(config.count("first_k_dense_replace"))


def add_choice(config: Settings, writer: GGUFWriter, experts: Experts, grouped: bool = True) -> None:
    """From which groups the experts are chosen, and how they are weighed."""
    groups = (config.count("n_group") or 1) if grouped else 1
    kept = config.get("topk_group", int) if groups > 1 else 1
    size, uneven = divmod(experts.count, groups)
    if uneven or kept > groups or kept * size < experts.used or (groups > 1 and size < 2):
        raise config.damaged(
            f"{experts.used} of {experts.count} experts cannot be chosen from {kept} of {groups} groups"
        )
    if kept == groups:  # which limits nothing, and which llama.cpp does not load
        groups = kept = 1
    writer.add_expert_group_count(groups)
    writer.add_expert_group_used_count(kept)
    writer.add_expert_weights_norm(config.get("norm_topk_prob", bool, False))
    writer.add_expert_weights_scale(config.get("routed_scaling_factor", float, 1.0))
