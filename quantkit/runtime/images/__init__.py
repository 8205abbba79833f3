"""Images in prompts: the parts of messages, their tokens, and the steps that carry their vectors."""
