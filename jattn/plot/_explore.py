"""`plot.explore`: checks what it is given, and gathers the page's data."""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from jax.typing import ArrayLike

from jattn._core.statistics import Statistics
from jattn._layer.trace import Trace
from jattn.plot._heads import TOP, Layer, heads_of, shape_of
from jattn.plot._inputs import as_labels, check_shape
from jattn.plot._measures import measure
from jattn.plot._packing import pack_heads
from jattn.plot._page import Page

_MOST_HEADS = 2**13
_MOST_TOKENS = 2**18
_MOST_LISTED_KEYS = 20_000_000

_OneLayer = Trace | Statistics | ArrayLike


def explore(
    layers: _OneLayer | Sequence[_OneLayer] | Mapping[str, _OneLayer],
    *,
    queries: Iterable[object] | None = None,
    keys: Iterable[object] | None = None,
) -> Page:
    """Makes an interactive page of every layer and head. `page.save(path)` writes it as HTML.

    Args:
        layers: a `Trace`, a `Statistics` or weights [..., heads, q_len, k_len]; or a list or dict
            of them, one for each layer; or what `sow` or `nnx.capture` has collected. Weights may
            be PyTorch's. Of a batch, the page shows the first example.
        queries: one label a query; positions by default.
        keys: one label a key; by default the queries' if there are as many, or else positions.
    """
    named = list(_named_layers(layers, ""))
    q_len, k_len = _common_lengths(named)
    _check_size([layer for _, layer in named], q_len, k_len)
    query_labels, key_labels = as_labels(queries, q_len, "queries"), as_labels(keys, k_len, "keys")
    reads_itself = q_len == k_len and key_labels in (None, query_labels)
    tokens = _token_ids(query_labels or range(q_len)) if reads_itself else None

    heads = [head for _, layer in named for head in heads_of(layer)]
    return Page(
        {
            "lengths": (q_len, k_len),
            "queries": query_labels,
            "keys": None if reads_itself else key_labels,
            "readsItself": reads_itself,
            "layers": [{"name": name, "heads": shape_of(layer)[-3]} for name, layer in named],
            "examples": max(math.prod(shape_of(layer)[:-3]) for _, layer in named),
            "heads": [
                packed
                | {
                    "measures": measure(head, tokens),
                    "knowsMask": head.allowed is not None,
                    "seemsCausal": head.seems_causal,
                }
                for head, packed in zip(heads, pack_heads(heads), strict=True)
            ],
        }
    )


def _named_layers(layers: object, name: str) -> Iterator[tuple[str, Layer]]:
    """Opens nested containers too, such as what Flax's `sow` collects."""
    layers = _without_nnx(layers)
    if isinstance(layers, Mapping):
        for key, inner in layers.items():
            yield from _named_layers(inner, f"{name}/{key}" if name else str(key))
    elif isinstance(layers, list | tuple):
        for index, inner in enumerate(layers):
            numbered = name if name and len(layers) == 1 else f"{name or 'layer'} {index}"
            yield from _named_layers(inner, numbered)
    elif isinstance(layers, Trace | Statistics) or hasattr(layers, "shape"):
        yield name, layers  # type: ignore[misc]
    else:
        raise TypeError(
            "explore takes a Trace, a Statistics or an array of weights, or a list or dict of "
            f"them. Got {type(layers).__name__}" + (f" for {name!r}." if name else ".")
        )


def _without_nnx(value: object) -> object:
    """The value of an NNX variable, or the states in the `(output, *states)` of `nnx.capture`."""
    if nnx := sys.modules.get("flax.nnx"):  # it does not import with every JAX
        if isinstance(value, nnx.Variable):
            return value.get_value()
        if isinstance(value, tuple) and len(value) > 1:
            output, *states = value
            if not isinstance(output, nnx.State) and all(isinstance(s, nnx.State) for s in states):
                return nnx.merge_state(*states)
    return value


def _common_lengths(named: list[tuple[str, Layer]]) -> tuple[int, ...]:
    if not named:
        raise ValueError("explore got no layers. Pass a Trace, a Statistics or weights.")
    first_name, first = named[0]
    lengths = shape_of(first)[-2:]
    for name, layer in named:
        check_shape(shape := shape_of(layer))
        if shape[-2:] != lengths:
            raise ValueError(
                f"All layers of a page share their queries and keys, but {first_name!r} has "
                f"lengths {lengths} and {name!r} has {shape[-2:]}. Make a page for each."
            )
        if _listed_keys(layer) == 0:
            raise ValueError("The page lists each query's top keys. Take statistics with top >= 1.")
    return lengths


def _check_size(layers: list[Layer], q_len: int, k_len: int) -> None:
    heads = sum(shape_of(layer)[-3] for layer in layers)
    listed = sum(shape_of(layer)[-3] * max(q_len * _listed_keys(layer), k_len) for layer in layers)
    for what, count, limit, advice in (
        ("heads", heads, _MOST_HEADS, "Pass fewer layers, such as layers[::2]."),
        ("tokens", max(q_len, k_len), _MOST_TOKENS, "Use a shorter text."),
        (
            "listed keys (heads x queries x top)",
            listed,
            _MOST_LISTED_KEYS,
            "Pass fewer layers, such as layers[::2], use a shorter text, or take statistics "
            "with a smaller top=.",
        ),
    ):
        if count > limit:
            raise ValueError(
                f"This page would have {count:,} {what}, and the limit is {limit:,}. {advice}"
            )


def _listed_keys(layer: Layer) -> int:
    return layer.top_keys.shape[-1] if isinstance(layer, Statistics) else TOP


def _token_ids(labels: Iterable[object]) -> np.ndarray:
    ids: dict[object, int] = {}
    return np.array([ids.setdefault(label, len(ids)) for label in labels])
