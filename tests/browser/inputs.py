"""What the tests' pages are made of."""

import numpy as np

import jattn

WORDS = [f" w{index}" for index in range(40)]
HOSTILE = ["</script><script>alert(1)</script>", "<img src=x onerror=alert(1)>", "<!--", '"&lt;']


def softmax(scores):
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def random_weights(*shape):
    """Causal, and some heads are sharper than others."""
    rng = np.random.default_rng(0)
    scores = rng.normal(size=shape) * rng.uniform(0.3, 4, (*shape[:-2], 1, 1))
    return softmax(np.where(np.tri(*shape[-2:]), scores, -np.inf))


WEIGHTS = random_weights(2, 3, 40, 40)


def looking_back(length, back, block):
    """The statistics of a head in which each query reads only the key `back` tokens before it."""
    queries, keys = np.arange(length), np.maximum(np.arange(length) - back, 0)
    weight_map = np.zeros((1, length // block, length // block))
    np.add.at(weight_map[0], (queries // block, keys // block), 1 / block)
    zeros, mass = np.zeros((1, length)), np.bincount(keys, minlength=length)[None]
    return jattn.Statistics(
        zeros, zeros, mass, keys[None, :, None], zeros[..., None] + 1, weight_map
    )
