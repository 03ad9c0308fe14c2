"""`LatentAttention`'s plain call, against float64."""

import pickle

import jax
import numpy as np
import pytest

import jattn
from jattn import masks
from tests.support import latent, oracle
from tests.support.latent import FULL, INDEXED, PLAIN
from tests.support.problems import normal

X, CAUSAL = normal(0, 2, 10, latent.FEATURES), np.tri(10, dtype=bool)
VALID = np.array([[0, 0, 1, 1, 0, 1, 1, 1, 1, 1], [1] * 10], bool)


@pytest.mark.parametrize("build", latent.BOTH)
@pytest.mark.parametrize("settings", [PLAIN | {"rope": None}, FULL, INDEXED])
def test_equals_the_oracle(build, settings):
    layer = build(**settings)
    oracle.assert_close(layer(X, mask=masks.causal()), latent.expected(layer, X, CAUSAL))


@pytest.mark.parametrize("as_bias", [False, True])
def test_the_indexer_spends_no_choice_on_padding(as_bias):
    layer, hidden = latent.Linen(**INDEXED), np.where(VALID, 0, -np.inf)[:, None, None]
    options = {"mask": masks.causal() & masks.padding(VALID)}
    options = {"mask": masks.causal(), "bias": hidden} if as_bias else options
    y = layer(np.where(VALID[..., None], X, np.nan), **options)
    wanted = latent.expected(layer, X, CAUSAL & VALID[:, None, None])
    oracle.assert_close(y[VALID], wanted[VALID])


@pytest.mark.parametrize("low", [-100, -1e4, np.finfo(np.float32).min])
def test_the_indexer_takes_a_low_bias_as_the_mask_that_it_stands_for(low):
    layer, bias = latent.Linen(**INDEXED), np.where(CAUSAL, 0, low).astype(np.float32)
    oracle.assert_close(layer(X, bias=bias), latent.expected(layer, X, CAUSAL))


def test_a_bias_that_is_low_everywhere_hides_nothing_from_the_indexer():
    layer, bias = latent.Linen(**INDEXED), np.full((10, 10), -128, np.float32)
    (_, got), (_, wanted) = (layer(X, bias=x, return_selected=True) for x in (bias, None))
    np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(
    "mask",
    [
        np.ones((2, 3, 10, 10), bool),
        masks.causal() & masks.from_fn(lambda h, i, j: (h > 0) | (i == j)),
        ~masks.selected(np.zeros((2, 3, 10, 1), int)),
    ],
    ids=["array", "function", "list"],
)
def test_the_indexer_refuses_a_mask_for_each_head(mask):
    with pytest.raises(ValueError, match="for all heads at once"):
        latent.Linen(**INDEXED)(X, mask=mask)


def test_the_indexer_is_exported_with_symbolic_sizes():
    layer = latent.Linen(**INDEXED)

    def run(x):
        cache = layer(method="init_cache", batch=x.shape[0], capacity=12)
        causal = masks.from_fn(lambda h, i, j: j <= i)
        return layer(x, mask=causal), layer(x, cache, method="decode")[0]

    shape = jax.export.symbolic_shape(f"b, n, {latent.FEATURES}")
    exported = jax.export.export(jax.jit(run))(jax.ShapeDtypeStruct(shape, np.float32))
    for n in 2, 10:  # fewer keys than the indexer may choose, and more
        for y in exported.call(X[:, :n]):
            oracle.assert_close(y, latent.expected(layer, X, CAUSAL)[:, :n])


def test_another_layer_can_read_the_indexers_choice():
    layer, reader = latent.Linen(**INDEXED), latent.Linen(**FULL)
    _, chosen = layer(X, mask=masks.causal(), return_selected=True)
    allowed = latent.expected_heads(layer, X, CAUSAL)[-1]
    oracle.assert_close(reader(X, mask=masks.selected(chosen)), latent.expected(reader, X, allowed))
    with pytest.raises(ValueError, match="needs an indexer"):
        reader(X, return_selected=True)


@pytest.mark.slow
def test_padding_that_is_not_finite_reaches_no_gradient():
    layer, valid = latent.Linen(**FULL), VALID.astype("i4")

    @jax.jit
    @jax.grad
    def gradients(params, x):
        y = layer.module.apply({"params": params}, x, mask=masks.segments(2 * valid, valid + 1))
        return (y**2).sum()

    wanted = gradients(layer.params, X)
    for padding in np.nan, 1e30:
        got = gradients(layer.params, np.where(VALID[..., None], X, np.float32(padding)))
        jax.tree.map(oracle.assert_close, got, wanted)


@pytest.mark.parametrize("build", latent.BOTH)
def test_trace_and_statistics_show_what_the_indexer_left(build):
    layer = build(**INDEXED)
    q, k, _, allowed = latent.expected_heads(layer, X, CAUSAL)
    weights = oracle.attention(q, k, np.broadcast_to(np.eye(10), (2, 3, 10, 10)), allowed=allowed)[
        0
    ]
    trace = layer(X, mask=masks.causal(), method="trace")
    oracle.assert_close(trace.k, k)
    oracle.assert_close(trace.weights, weights)
    oracle.assert_close(trace.output, latent.expected(layer, X, CAUSAL))
    found = layer(X, mask=masks.causal(), method="statistics")
    oracle.assert_close(found.key_mass, weights.sum(-2))


def test_its_trace_can_be_explored(tmp_path):
    trace = latent.Linen(**FULL)(X[:1], mask=masks.causal(), method="trace")
    jattn.plot.explore(trace).save(tmp_path / "page.html")
    assert (tmp_path / "page.html").stat().st_size


@pytest.mark.parametrize("build", latent.BOTH)
def test_it_pickles(build):
    layer = build(**FULL)
    layer.module = pickle.loads(pickle.dumps(layer.module))
    oracle.assert_close(layer(X, mask=masks.causal()), latent.expected(layer, X, CAUSAL))


@pytest.mark.parametrize("build", latent.BOTH)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"index_top": 4}, "index_heads and index_d_k"),
        ({"index_rope": jattn.Rope("half")}, "needs index_top"),
        ({"d_rope": 0}, "rope=None"),
        ({"d_rope": 3}, "d_rope=3"),
        ({"latent_rank": 0}, "at least 1"),
        ({"use_bias": ("key",)}, "names from"),
        ({"use_bias": ("query_down",)}, "query_rank"),
        ({"latent_rnk": 3}, "Did you mean 'latent_rank'"),
    ],
)
def test_mistakes_are_named(build, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(**PLAIN | change)
