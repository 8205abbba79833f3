"""Measures or forecasts quality, speed and memory."""
