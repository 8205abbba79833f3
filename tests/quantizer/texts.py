"""Text for the tiny models, whose tokens are a letter or two long."""

import random


def write_text(path, words=400):
    rng = random.Random(0)
    spelled = ["".join(rng.choices("etaoinshrdlumwé,.7", k=rng.randint(1, 7))) for _ in range(words)]
    text = "".join(word + rng.choice("      \n") for word in spelled)
    path.write_bytes(f"<|im_start|>{text}\n".encode())
    return path
