"""Chooses the device of each layer and tensor."""
