"""Images in prompts: their tokens, the encoder that gives them vectors, and the steps that carry those."""
