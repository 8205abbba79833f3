"""What a model is calibrated on: text that it writes itself, and users' texts and chat logs."""

from quantkit.quantizer.texts.mixture import Texts

__all__ = ["Texts"]
