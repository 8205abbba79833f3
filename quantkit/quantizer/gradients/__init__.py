"""Reverse-mode differentiation of a recorded graph, on the CPU and a layer at a time."""

from quantkit.quantizer.gradients.fisher import sample_gradients
from quantkit.quantizer.gradients.network import lacking_rules, states_bytes
from quantkit.quantizer.gradients.passes import Product

__all__ = ["Product", "lacking_rules", "sample_gradients", "states_bytes"]
