import numpy as np

# For logits of deviation 2. Rounding the KV cache to float16 alone moves them by about 5e-3; a wrong formula
# moves them by more than 0.1.
F16_CACHE_ERROR = 2e-2
# int8 activations add an error of about 3e-5 of the signal's energy at each of a tiny model's matmuls.
INT8_MODEL_NMSE = 2e-3


def some_tokens(count, seed=0, vocabulary=512):
    return np.random.default_rng(seed).integers(vocabulary, size=count).tolist()


def ask(text):
    return [{"role": "user", "content": text}]
