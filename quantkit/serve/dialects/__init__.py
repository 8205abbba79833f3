"""Each API that clients speak, as a translation to and from the one conversation model."""
