"""A call to `attention`, stated once for jattn and once for the oracle."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jattn
from jattn import masks, scores
from tests.support import oracle


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def stripes(head, query, key, period):
    return (query + key + head) % period.astype(key.dtype) != 0


def tilt(score, head, query, key, params):
    return score * params[0] + params[1] * jnp.sin(
        0.25 * (query - key + 4 * head).astype(score.dtype)
    )


@dataclasses.dataclass
class Problem:
    """`mask` is an expression: a name, or a tuple such as ("&", "causal", ("~", "padding"))."""

    mask: object = None
    modifiers: tuple = ()
    bias: tuple | None = None  # which of batch, heads, q_len and k_len it varies along
    sinks: bool = False
    scale: float | None = None
    q_offset: object = 3
    dtype: object = np.float32
    batch: int = 2
    heads: int = 6
    kv_heads: int = 3
    q_len: int = 11
    k_len: int = 17
    d_k: int = 8
    d_v: int = 5
    seed: int = 0

    def __post_init__(self):
        self.rng = np.random.default_rng(self.seed)
        self.shape = (self.batch, self.heads, self.q_len, self.k_len)
        offset = 0 if self.q_offset is None else self.q_offset
        self.head = np.arange(self.heads)[:, None, None]
        self.query = np.reshape(offset, (-1, 1, 1, 1)) + np.arange(self.q_len)[:, None]
        self.key = np.arange(self.k_len)
        self.jattn_mask, self.allowed = self.build(self.mask) if self.mask else (None, True)
        self.arrays = {
            "q": self.draw(self.batch, self.heads, self.q_len, self.d_k),
            "k": self.draw(self.batch, self.kv_heads, self.k_len, self.d_k),
            "v": self.draw(self.batch, self.kv_heads, self.k_len, self.d_v),
        }
        self.cotangent = self.draw(self.batch, self.heads, self.q_len, self.d_v)
        if self.bias:
            shape = (size if on else 1 for size, on in zip(self.shape, self.bias, strict=True))
            bias = self.draw(*shape)
            bias[self.rng.random(bias.shape) < 0.1] = -np.inf
            self.arrays["bias"] = bias
        if self.sinks:
            self.arrays["sinks"] = self.draw(self.heads)
        for name, shape in {
            "t5": (8, self.heads),
            "t5_causal": (6, self.heads),
            "tilt": (2,),
        }.items():
            if name in self.modifiers:
                self.arrays[name] = self.draw(*shape)

    def draw(self, *shape):
        return self.rng.normal(size=shape).astype(self.dtype)

    def build(self, expression):
        """The mask, and what it means as a dense array."""
        query, key, rng = self.query, self.key, self.rng
        counts = rng.integers(0, self.k_len + 1, self.batch)
        n = counts[:, None, None, None]
        match expression:
            case "causal":
                return masks.causal(), key <= query
            case ("window", left, right):
                early = False if left is None else query - key > left
                late = False if right is None else key - query > right
                return masks.window(left, right), np.logical_not(early | late)
            case "traced_window":
                left = rng.integers(0, 9, self.batch)
                behind = query - key
                return masks.window(left, 1), (behind <= left[:, None, None, None]) & (behind >= -1)
            case "chunked":
                return masks.chunked(6), (key <= query) & (key // 6 == query // 6)
            case "lengths":
                return masks.lengths(counts), key < n
            case "prefix":
                return masks.prefix_lm(counts), (key <= query) | (key < n)
            case "padding":
                valid = rng.random((self.batch, self.k_len)) < 0.7
                return masks.padding(valid.astype(int)), valid[:, None, None]
            case "segments" | "scattered_segments":
                ids, kv_ids = (rng.integers(0, 3, (self.batch, n)) for n in self.shape[2:])
                if expression == "segments":
                    ids, kv_ids = np.sort(ids), np.sort(kv_ids)
                return masks.segments(ids, kv_ids), ids[:, None, :, None] == kv_ids[:, None, None]
            case "array" | "matrix":
                array = rng.random(self.shape if expression == "array" else self.shape[2:]) < 0.6
                return masks.window(None, None) & array, array
            case "from_fn":
                return masks.from_fn(stripes, counts + 2), stripes(self.head, query, key, n + 2)
            case ("selected", q_block, k_block, n, by):
                heads = {"head": self.heads, "kv_head": self.kv_heads, "all": 1}[by]
                rows, blocks = -(-self.q_len // q_block), -(-self.k_len // k_block)
                indices = rng.integers(-1, blocks, (self.batch, heads, rows, n))
                dense = (indices[..., None] == key // k_block).any(-2).repeat(q_block, -2)
                dense = dense[:, :, : self.q_len].repeat(self.heads // heads, 1)
                return masks.selected(indices, q_block=q_block, k_block=k_block), dense
            case ("~", inner):
                mask, dense = self.build(inner)
                return ~mask, np.logical_not(dense)
            case (operator, first, second):
                (a, dense_a), (b, dense_b) = self.build(first), self.build(second)
                return (a & b, dense_a & dense_b) if operator == "&" else (a | b, dense_a | dense_b)

    def options(self, arrays):
        build = {
            "cap": lambda: scores.soft_cap(1.5),
            "alibi": lambda: scores.alibi(self.heads),
            "t5": lambda: scores.relative_bias(arrays["t5"], max_distance=8),
            "t5_causal": lambda: scores.relative_bias(arrays["t5_causal"], False, 12),
            "tilt": lambda: scores.from_fn(tilt, arrays["tilt"]),
        }
        chain = [build[name]() for name in self.modifiers]
        return {
            "mask": self.jattn_mask,
            "bias": arrays.get("bias"),
            "score_mod": scores.chain(*chain) if chain else None,
            "sinks": arrays.get("sinks"),
            "scale": self.scale,
            "q_offset": self.q_offset,
        }

    def run(self, arrays, attention=jattn.attention, **options):
        return attention(arrays["q"], arrays["k"], arrays["v"], **self.options(arrays), **options)

    def modify(self, score, arrays):
        ahead = self.key - self.query
        for name in self.modifiers:
            if name == "cap":
                score = 1.5 * np.tanh(score / 1.5)
            elif name == "alibi":
                score = score - np.array(oracle.alibi_slopes(self.heads))[self.head] * abs(ahead)
            elif name == "tilt":
                score = score * arrays[name][0] + arrays[name][1] * np.sin(self.head - ahead / 4)
            else:
                sizes = (8, True, 8) if name == "t5" else (6, False, 12)
                bucket = np.vectorize(lambda n, s=sizes: oracle.t5_bucket(int(n), *s), [int])(ahead)
                score = score + arrays[name][bucket, self.head]
        return score

    def expected(self, keep=1.0):
        arrays = {name: x.astype(np.float64) for name, x in self.arrays.items()}
        output, gradients = oracle.attention(
            *(arrays[name] for name in "qkv"),
            allowed=self.allowed,
            bias=arrays.get("bias", 0.0),
            modify=lambda score: self.modify(score, arrays),
            sinks=arrays.get("sinks"),
            scale=self.scale,
            keep=keep,
        )
        found = gradients(self.cotangent)
        for name in arrays.keys() - found.keys():
            if name == "bias":
                found[name] = oracle.sum_to(found["scores"], arrays[name].shape)
                continue
            found[name] = np.zeros(arrays[name].shape)
            for index in np.ndindex(found[name].shape):  # by the complex step
                nudged = arrays[name].astype(complex)
                nudged[index] += 1e-30j
                slope = self.modify(found["scaled"], arrays | {name: nudged}).imag * 1e30
                found[name][index] = (found["scores"] * slope).sum()
        return output, {name: found[name] for name in arrays}

    def solve(self, arrays=None, **options):
        """jattn's output and gradients."""

        @jax.jit
        def both(arrays, cotangent):
            output, pullback = jax.vjp(lambda arrays: self.run(arrays, **options), arrays)
            return output, pullback(cotangent + jnp.zeros_like(output))[0]

        return both(self.arrays if arrays is None else arrays, self.cotangent)

    def check(self, arrays=None, keep=1.0, **options):
        (output, gradients), (expected, wanted) = self.solve(arrays, **options), self.expected(keep)
        assert output.dtype == self.dtype
        oracle.assert_close(output, expected, self.dtype, "output")
        for name, gradient in gradients.items():
            assert gradient.dtype == self.dtype
            oracle.assert_close(gradient, wanted[name], self.dtype, f"gradient of {name}")

    def poisoned(self):
        """The arrays, with NaN in each key that nothing reads and each query that reads nothing."""
        readable = np.broadcast_to(
            self.allowed & (self.arrays.get("bias", 0) != -np.inf), self.shape
        )
        by_kv_head = (self.batch, self.kv_heads, self.heads // self.kv_heads, *self.shape[2:])
        read = readable.reshape(by_kv_head).any((2, 3))
        arrays = {name: x.copy() for name, x in self.arrays.items()}
        arrays["q"][~readable.any(-1)] = np.nan
        arrays["k"][~read], arrays["v"][~read] = np.nan, np.inf
        return arrays
