import numpy as np

from quantkit.runtime.generate.batch import Job

# For logits of deviation 2. Rounding the KV cache to float16 alone moves them by about 5e-3; a wrong formula
# moves them by more than 0.1.
F16_CACHE_ERROR = 2e-2
# int8 activations add an error of about 3e-5 of the signal's energy at each of a tiny model's matmuls.
INT8_MODEL_NMSE = 2e-3


def some_tokens(count, seed=0, vocabulary=512):
    return np.random.default_rng(seed).integers(vocabulary, size=count).tolist()


def ask(text):
    return [{"role": "user", "content": text}]


class Recital(Job):
    """Follows a known text, from the end of its first `prompt` tokens."""

    def __init__(self, text, prompt, **options):
        super().__init__(text[:prompt], options.pop("wanted", prompt - 1), **options)
        self.text, self.first, self.logits, self.error = text, self.wanted, [], None

    def take(self, logits):
        self.logits.append(logits.copy())
        self.tokens += self.text[len(self.tokens) : self.wanted + 2]
        self.is_over = self.wanted + 1 == len(self.text)

    def fail(self, error):
        self.error, self.is_over = error, True


def finish(batch, *jobs):
    batch.waiting += jobs
    while batch.waiting or batch.running:
        batch.step()
    assert batch.cache.available_pages == batch.cache.page_count
