"""Measurements, each run from the checkout as `python -m bench.NAME`."""
