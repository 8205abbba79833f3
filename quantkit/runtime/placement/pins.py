"""Applies the user's rules to a model's tensors."""

import logging
from collections.abc import Collection

from quantkit import graph
from quantkit.errors import ArgumentError
from quantkit.format import GGUFFile
from quantkit.graph.derived import source_of
from quantkit.graph.recording import Recording
from quantkit.runtime.options.rules import ALL_LAYERS, CPU, PlacementOptions, Rule

_LOG = logging.getLogger("quantkit")


def pinned_tensors(
    placement_options: PlacementOptions, recording: Recording, file: GGUFFile
) -> dict[str, str]:
    """The device of each of `recording.tensors` that the options decide."""
    experts = [node for node in recording.nodes if isinstance(node, graph.Experts)]
    movable = {*recording.tensors.values(), *(name for node in experts for name in node.weights)}
    pins: dict[str, str] = {}
    for rule in placement_options.rules:
        if rule.device == CPU and _stays_in_file(rule, recording, file):
            continue
        fresh = [name for name in _matches(rule, movable, file) if name not in pins]
        if not fresh:
            _LOG.warning("%s has no effect: earlier rules take all that it matches.", rule.origin)
        pins |= dict.fromkeys(fresh, rule.device)

    on_cpu = [node for node in experts if recording.stages[node] < placement_options.cpu_moe_layers]
    flag = "--cpu-moe" if placement_options.cpu_moe_layers == ALL_LAYERS else "--n-cpu-moe"
    if placement_options.cpu_moe_layers and not on_cpu:
        if experts:
            raise ArgumentError(
                f"--n-cpu-moe {placement_options.cpu_moe_layers} matches nothing: the first layer with "
                f"routed experts in {file.path} is layer {recording.stages[experts[0]]}, counting from 0. "
                "Give more."
            )
        raise ArgumentError(f"{flag} matches nothing: {file.path} has no routed experts. Leave it out.")
    if on_cpu and all(pins.get(name, CPU) != CPU for node in on_cpu for name in node.weights):
        _LOG.warning("%s has no effect: the rules come first, and put all those experts on GPUs.", flag)
    pins = {name: CPU for node in on_cpu for name in node.weights} | pins

    parted = [node for node in experts if len({pins.get(name) for name in node.weights}) > 1]
    for node in parted:
        named = [pins[name] for name in node.weights if name in pins]
        pins |= dict.fromkeys(node.weights, CPU if CPU in named else named[0])
    if parted:
        _LOG.warning(
            "The gate, up and down of a layer's experts stay together, so in %d layer(s) the rules move all "
            "three, such as %s to %s.",
            len(parted),
            ", ".join(parted[0].weights),
            pins[parted[0].down],
        )
    return pins


def host_tensors(recording: Recording, file: GGUFFile) -> set[str]:
    """Those that no device loads, where `Input` nodes may look rows up in them."""
    loaded = {source_of(name) for node in recording.nodes for name in node.weights}
    return file.tensors.keys() - loaded if recording.inputs else set()


def _stays_in_file(rule: Rule, recording: Recording, file: GGUFFile) -> bool:
    found = set(filter(rule.pattern.search, file.tensors))
    return bool(found) and found <= host_tensors(recording, file)


def _matches(rule: Rule, movable: Collection[str], file: GGUFFile) -> list[str]:
    found = list(filter(rule.pattern.search, file.tensors))
    if not found:
        raise ArgumentError(
            f"{rule.origin} matches no tensor of {file.path}. `quantkit inspect --tensors` lists their names."
        )
    if not (usable := [name for name in found if name in movable]):
        raise ArgumentError(
            f"{rule.origin} matches only tensors such as {found[0]}, which have no place of their own. "
            "Match the matrices that they go with."
        )
    return usable
