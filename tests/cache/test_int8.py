"""An int8 cache on keys such as real models have. tests/peers has the models themselves."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import jattn
from jattn import KVCache, masks, scores
from tests.cache.support import BEHIND, KEY, K, Q, V, decode, empty, full
from tests.support import oracle
from tests.support.problems import normal

LENGTH, LARGE = 300, np.arange(64) % 16 == 3
CAUSAL = np.tri(LENGTH, dtype=bool)


def hard_inputs():
    """One example each: large biases, large scales, biases that drift, and one huge key."""
    q, k, v = normal(0, 4, 2, LENGTH, 64), normal(1, 4, 1, LENGTH, 64), normal(2, 4, 1, LENGTH, 9)
    q, k = np.array(q), np.array(k)
    k[0] += 130 * LARGE
    k[1], q[1] = k[1] * (1 + 99 * LARGE), q[1] / (1 + 99 * LARGE)
    k[2] += 300 * LARGE * np.linspace(0, 1, LENGTH)[:, None] ** 2
    q[2] /= 1 + 99 * LARGE
    k[3, :, 5], q[3, ..., 0] = -1e5 * (np.arange(64) == 0), 1
    return q, k, v


@pytest.mark.parametrize("way", ["prompt", "tokens", "tokens-in-pages"])
def test_large_features_cost_under_3_percent(way):
    q, k, v = hard_inputs()
    pages = {"pages": 40, "page_size": 32} if way == "tokens-in-pages" else {}
    cache = empty(LENGTH, 4, num_kv_heads=1, d_k=64, d_v=9, dtype=jnp.int8, **pages)
    if way == "prompt":
        output, cache = jattn.decode(q, k, v, cache)
    else:
        tokens = [np.moveaxis(x, 2, 0)[:, :, :, None] for x in (q, k, v)]
        cache, rows = jax.lax.scan(lambda c, qkv: jattn.decode(*qkv, c)[::-1], cache, tokens)
        output = np.moveaxis(rows[:, :, :, 0], 0, 2)
    wanted = oracle.attention(q, k, v, allowed=CAUSAL)[0]
    errors = [
        np.linalg.norm(x - y) / np.linalg.norm(y)
        for x, y in zip(np.asarray(output), wanted, strict=True)
    ]
    assert max(errors) < 0.03, errors


def test_the_fields_give_back_what_sinks_caps_and_the_lse_see():
    k, sinks = K + 3, normal(3, 4)
    options = {"sinks": sinks, "score_mod": scores.soft_cap(9.0), "scale": np.array(0.3, "f4")}
    (output, lse), cache = jattn.decode(
        Q, k, V, empty(13, dtype="int8"), return_lse=True, **options
    )
    saved = jax.device_get(cache)
    keys = saved.k * saved.k_scale[..., None] * saved.k_spread + saved.k_mean
    values = saved.v * saved.v_scale[..., None]
    np.testing.assert_allclose(keys, k, atol=0.02)
    wanted = jattn.attention(Q, keys, values, mask=BEHIND >= 0, return_lse=True, **options)
    jax.tree.map(oracle.assert_close, (output, lse), wanted)
    loaded = serialization.from_bytes(empty(13, dtype="int8"), serialization.to_bytes(cache))
    jax.tree.map(np.testing.assert_array_equal, loaded, pickle.loads(pickle.dumps(saved)))


def test_padding_has_no_say_in_the_statistics():
    valid = np.array([[0], [2], [5]]) <= KEY
    step = functools.partial(jattn.decode, mask=masks.padding(valid))
    outputs = []
    for rubbish in 0, 7, np.nan:
        k, cache = (
            np.where(valid[:, None, :, None], K, np.float32(rubbish)),
            empty(13, dtype="int8"),
        )
        for part in np.s_[:6], np.s_[6:12]:
            output, cache = step(Q[:, :, part], k[:, :, part], V[:, :, part], cache)
        outputs.append(output)
    np.testing.assert_array_equal(outputs[1:], [outputs[0]] * 2)
    wanted = full((BEHIND >= 0) & valid[:, None, None])[:, :, 6:12]
    np.testing.assert_allclose(outputs[0], wanted, atol=0.04)


def test_a_tree_that_orbax_saved_without_statistics_is_upgraded(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    scales = {f"{name}_scale": abs(x).max(-1) / 127 for name, x in {"k": K, "v": V}.items()}
    k, v = (
        np.round(x / scale[..., None]).astype("i1")
        for x, scale in zip((K, V), scales.values(), strict=True)
    )
    old = {"k": k, "v": v, "lengths": np.full(3, 7, "i4"), "overflowed": np.zeros(3, bool)} | scales
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "cache", old)
        checkpointer.wait_until_finished()
        saved = checkpointer.restore(tmp_path / "cache")
    cache = serialization.from_state_dict(empty(13, dtype="int8"), saved)
    output, cache = decode(cache, 7, 13, mask=masks.padding(np.ones((3, 13), bool)))
    np.testing.assert_allclose(output, full(BEHIND >= 0)[:, :, 7:], atol=0.04)
    np.testing.assert_array_equal(cache.k[:, :, :7], k[:, :, :7])
    with pytest.raises(ValueError, match="saved cache has"):
        serialization.from_state_dict(empty(13, dtype="int8"), saved | {"positions": k})


def test_it_takes_about_a_quarter_of_the_memory():
    def size(dtype):
        sizes = {"batch": 3, "capacity": 128, "num_kv_heads": 2, "d_k": 64, "dtype": dtype}
        return sum(x.nbytes for x in jax.tree.leaves(KVCache.create(**sizes)))

    assert size(jnp.int8) < 0.3 * size(jnp.float32)
