"""A NaN or an infinity reaches what the mask connects it to, and nothing else."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import oracle
from tests.support.problems import Problem

LONG = {"q_len": 70, "k_len": 90, "q_offset": 20, "heads": 4, "kv_heads": 2}
CASES = {
    "two documents": {"mask": ("&", "causal", "segments"), **LONG, "d_k": 20, "d_v": 33},
    "rows narrower than a vector": {"mask": ("window", 5, 2), **LONG, "d_k": 3, "d_v": 2},
    "a bias of -inf": {"bias": (1, 0, 1, 1), **LONG, "dtype": np.float16},
    "a step of three tokens": {"mask": "causal", "q_len": 3, "q_offset": 14, "d_v": 19},
    "a step with a mask per head": {"mask": "array", "q_len": 1, "d_v": 24, "dtype": jnp.bfloat16},
    "lists as a mask": {"mask": ("selected", 1, 1, 30, "kv_head"), **LONG},
}


def reached(problem, name, spoiled):
    """Flags for the output and each gradient: may these `spoiled` entries of an input get there?"""
    bias = problem.arrays.get("bias", 0)
    allowed = np.broadcast_to(problem.allowed & (bias != -np.inf), problem.shape)
    group = problem.heads // problem.kv_heads

    def to_keys(by_query):
        found = allowed.swapaxes(-1, -2) @ by_query
        return found.reshape(problem.batch, -1, group, *found.shape[2:]).any(2)

    entries = allowed @ spoiled.repeat(group, 1) if name in "kv" else spoiled
    rows = entries.any(-1, keepdims=True) & allowed.any(-1, keepdims=True)
    # A value, or the output's gradient, is only ever multiplied: its other features stay right.
    output = {"v": entries, "d_output": False}.get(name, rows)
    d_v = {"v": False, "d_output": to_keys(entries)}.get(name, to_keys(rows))
    return {"output": output, "q": rows, "k": to_keys(rows), "v": d_v}


@pytest.mark.parametrize("case", CASES)
def test_nothing_crosses_the_mask(isa, case):
    problem = Problem(**CASES[case])
    output, wanted = problem.expected()
    wanted["output"] = output

    @jax.jit
    def solve(arrays):
        d_output = arrays.pop("d_output")
        output, pull_back = jax.vjp(lambda x: problem.run(x, backend="native"), arrays)
        return {"output": output, **pull_back(d_output)[0]}

    clean = problem.arrays | {"d_output": problem.cotangent}
    for name, value in itertools.product(["q", "k", "v", "d_output"], [np.nan, np.inf]):
        spoiled = np.zeros(clean[name].shape, bool)
        spoiled[0, :, -1, -1] = spoiled[1, 0, spoiled.shape[2] // 20, 0] = True
        found = solve(clean | {name: np.where(spoiled, value, clean[name]).astype(problem.dtype)})
        for result, flags in reached(problem, name, spoiled).items():
            got, label = np.float32(found[result]), f"{result}, with {value} in {name}"
            flags = np.broadcast_to(flags, got.shape)
            kept = (np.where(flags, 0, x) for x in (got, wanted[result]))
            oracle.assert_close(*kept, problem.dtype, label)
            if np.isnan(value) or name in ("v", "d_output"):  # a score of -inf would be harmless
                assert not np.isfinite(got[flags]).any(), label
