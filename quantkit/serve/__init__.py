"""The OpenAI-compatible server. Only `config` can be imported without the `serve` extra."""
