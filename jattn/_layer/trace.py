"""Every intermediate value of one layer call, and its table."""

import dataclasses
import html
from typing import Any

from flax import struct
from jax import Array


def _step(meaning: str) -> Any:
    return struct.field(metadata={"meaning": meaning})


class Trace(struct.PyTreeNode):
    """Each step of attention as an array. Print it to see their shapes and meanings."""

    x: Array = _step("the input")
    joined_q: Array = _step("X W_Q: what each token seeks")
    joined_k: Array = _step("X W_K: what each token has")
    joined_v: Array = _step("X W_V: what each token says")
    q: Array = _step("Q split into heads, after any norm and rotation")
    k: Array = _step("K split into heads, after any norm and rotation")
    v: Array = _step("V split into heads")
    raw_scores: Array = _step("Q K^T: each query against each key")
    scaled_scores: Array = _step("times the scale, by default 1 / sqrt(d_k)")
    mask: Array = _step("True where a key may be read")
    masked_scores: Array = _step("after any modifier and bias; -inf where masked")
    weights: Array = _step("the softmax of each row, before any dropout")
    head_outputs: Array = _step("weights V: each head's average of the values")
    joined_heads: Array = _step("the heads side by side, after any gate")
    output: Array = _step("joined heads times W_O")

    def _rows(self) -> list[tuple[str, str, str]]:
        return [("step", "shape", "meaning")] + [
            (step.name, _shape(getattr(self, step.name)), step.metadata["meaning"])
            for step in dataclasses.fields(self)
        ]

    def __repr__(self) -> str:
        rows = self._rows()
        names, shapes = (max(len(row[column]) for row in rows) for column in (0, 1))
        return "\n".join(f"{name:{names}}  {shape:{shapes}}  {text}" for name, shape, text in rows)

    def _repr_html_(self) -> str:
        def line(tag: str, row: tuple[str, ...]) -> str:
            cells = (f'<{tag} style="text-align:left">{html.escape(text)}</{tag}>' for text in row)
            return f"<tr>{''.join(cells)}</tr>"

        head, *rows = self._rows()
        return f"<table>{line('th', head)}{''.join(line('td', row) for row in rows)}</table>"


def _shape(leaf: Any) -> str:
    # After jax.tree.map, a leaf may be anything.
    return str(list(leaf.shape)) if hasattr(leaf, "shape") else repr(leaf)
