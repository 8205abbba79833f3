"""Campaigns of bad input, kills and installs. docs/robustness.md describes them."""
