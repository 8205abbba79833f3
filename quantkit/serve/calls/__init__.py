"""Tool calls and reasoning: how a template writes them, and the grammar and parser that follow."""
