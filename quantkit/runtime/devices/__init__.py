"""The places that run nodes."""
