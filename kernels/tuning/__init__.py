"""Times the candidates of `gpu/choices.py` on the user's card, and remembers the winners."""
