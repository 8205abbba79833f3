"""Granite with experts."""

from quantkit.models.config import Config
from quantkit.models.granite.graph import Granite


class GraniteMoe(Granite):
    def rotates(self, config: Config) -> bool:
        return True  # llama.cpp has no switch for this one


GRAPH = GraniteMoe
