"""The server: its models, and the one conversation model. Only `config` needs no `serve` extra."""
