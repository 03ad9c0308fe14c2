"""Writes a page on which to explore every attention head of a language model as it reads a text.

Needs the `examples` extra (pip install '.[examples]'), and no PyTorch.
"""

import argparse
from pathlib import Path

import generate
import jax
import jax.numpy as jnp
from tokenizers import Tokenizer

import jattn
from jattn import plot


@jax.jit
def run_block(block: generate.Block, x: jax.Array) -> tuple[jax.Array, jattn.Statistics]:
    h = block.attention_norm(x)
    return block.feed_forward(x + block.attention(h)), block.attention(h, method="statistics")


def statistics_by_layer(model: generate.Model, ids: list[int]) -> list[jattn.Statistics]:
    x, layers = jnp.take(model.embedding, jnp.array([ids]), axis=0), []
    for block in model.blocks:
        x, statistics = run_block(block, x)
        layers.append(statistics)
    return layers


def tokenize(tokenizer: Tokenizer, text: str) -> tuple[list[int], list[str]]:
    """The tokens' ids and text. A character that takes several tokens goes with the first."""
    encoding, labels, start = tokenizer.encode(text), [], 0
    for token, (_, end) in zip(encoding.tokens, encoding.offsets, strict=True):
        labels.append(text[start:end] if end else token)  # one that the tokenizer added has no end
        start = max(start, end)
    return encoding.ids, labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help=f"hub name or folder, such as {generate.MODEL}")
    add("text", type=Path, help="a UTF-8 text file")
    add("--output", default="attention.html", help="the page (default: %(default)s)")
    add("--tokens", type=int, default=2048, help="read at most this many (default: %(default)s)")
    args = parser.parse_args()
    try:
        text = args.text.read_text(encoding="utf-8-sig")
        if not text or args.tokens < 1:
            raise ValueError(f"There is nothing to read: {args.text} is empty, or --tokens < 1.")
        model = generate.load(args.model)
        ids, labels = tokenize(generate.load_tokenizer(args.model), text)
        count = min(len(ids), args.tokens)
        layers = statistics_by_layer(model, ids[:count])
        plot.explore(layers, queries=labels[:count]).save(args.output)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    print(
        f"Wrote {args.output}: {len(layers)} layers on {count:,} of the text's {len(ids):,} tokens."
    )


if __name__ == "__main__":
    main()
