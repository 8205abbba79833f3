"""What the user asks of the runtime."""
