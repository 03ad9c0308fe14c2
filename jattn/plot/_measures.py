"""The numbers by which the page sorts heads."""

import numpy as np

from jattn.plot._heads import Head


def measure(head: Head, tokens: np.ndarray | None) -> dict[str, float | None]:
    """Means over the queries that read anything. None stands for NaN, which JSON lacks.

    `tokens` has an integer for each token, equal where their text is, if a text reads itself.
    """
    readers = max(1, np.count_nonzero(head.top_keys[:, 0] >= 0))
    means = {"entropy": head.entropy.sum() / readers, "first": head.key_mass[0] / readers}
    if tokens is not None:
        query, key = np.arange(len(tokens))[:, None], head.top_keys
        means["previous"] = head.top_weights.sum(where=key == query - 1) / readers
        if repeats := len(tokens) - len(np.unique(tokens)):
            follows_a_copy = (key >= 1) & (key <= query) & (tokens[key - 1] == tokens[query])
            means["induction"] = head.top_weights.sum(where=follows_a_copy) / repeats
    return {name: float(x) if np.isfinite(x) else None for name, x in means.items()}
