"""Backends that dequantize and multiply packed weights."""
