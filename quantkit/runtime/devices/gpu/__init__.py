"""Runs nodes on a GPU."""
