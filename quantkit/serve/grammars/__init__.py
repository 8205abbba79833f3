"""Grammars in llguidance's Lark: of JSON schemas, and of the markers around them."""
