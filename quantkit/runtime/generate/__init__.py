"""From logits to replies, alone or in batches."""
