"""Granite with experts, which its keys describe."""

from quantkit.models.granite.graph import Granite

GRAPH = Granite
