"""Converts a checkpoint's image encoder to an mmproj file, laid out as llama.cpp's converter does."""
