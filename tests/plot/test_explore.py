"""The data in `plot.explore`'s page, unpacked here and compared with float64 weights."""

import base64
import html
import importlib
import json
import re
import sys
import zlib

import jax
import numpy as np
import pytest

import jattn
from jattn import plot
from jattn.plot import _packing

HEADS, QUERIES, KEYS = 3, 23, 37
ALLOWED = np.tri(QUERIES, KEYS, -1, dtype=bool) | (np.arange(KEYS) > 30)
ALLOWED[0] = False  # a query with nothing to read; the next has fewer keys than are listed
COARSE = 0.072  # what a large page's maps may round away


@pytest.fixture(scope="module")
def inputs():
    """The same call as a Trace, a Statistics and float64 weights. The batch holds two examples."""
    rng = np.random.default_rng(0)
    x, context = (rng.normal(size=(2, n, 6)).astype("f4") for n in (QUERIES, KEYS))
    matrices = rng.normal(size=(4, 6, 6)).astype("f4") / 2

    @jax.jit
    def run():
        trace = jattn.trace(x, *matrices, HEADS, context=context, mask=ALLOWED)
        return trace, jattn.statistics(trace.q, trace.k, mask=ALLOWED, map_size=13)

    trace, statistics = jax.device_get(run())
    scores = np.einsum("bhqd,bhkd->bhqk", *(each.astype("f8") for each in (trace.q, trace.k)))
    powers = np.exp(scores / 2**0.5) * ALLOWED
    weights = powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300)
    return {"trace": trace, "statistics": statistics, "array": weights}


def document(page):
    return html.unescape(re.search(r'srcdoc="([^"]*)"', page._repr_html_())[1])


def data_of(page):
    return json.loads(re.search(r'application/json">([^<]*)</script>', document(page))[1])


def inflate(text):
    planes = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
    return planes.reshape(4, -1).T.tobytes()


def unpack(part, name):
    if name in part.get("positions", {}):
        return np.frombuffer(inflate(part["positions"][name]), "<i4")
    mantissa, exponent = np.frombuffer(inflate(part["arrays"][name]), "<i2").reshape(-1, 2).T
    with np.errstate(over="ignore", invalid="ignore"):
        return (mantissa * 10.0 ** (exponent - 128)).reshape(part.get("shape", -1))


def assert_three_digits(stored, true):
    """`stored` is a correct rounding of `true`, but for float32's own error."""
    true = np.asarray(true, float).ravel()
    ends = [[float(f"{x * (1 + error):.2e}") for x in true] for error in (-1e-5, 1e-5)]
    assert np.isclose(stored.ravel(), ends, rtol=1e-12, atol=0).any(0).all()


def merged(weights, height, width):
    rows, columns = range(0, QUERIES, height), range(0, KEYS, width)
    return [[weights[i : i + height, j : j + width].sum(1).mean() for j in columns] for i in rows]


@pytest.mark.parametrize("kind", ["trace", "statistics", "array"])
def test_the_page_holds_the_first_examples_weights(inputs, kind):
    data = data_of(plot.explore(inputs[kind]))
    assert data["examples"] == 2
    for head, weights in zip(data["heads"], inputs["array"][0], strict=True):
        order = np.argsort(-weights)[:, :8]
        best = np.take_along_axis(weights, order, -1)
        entropy = -(weights * np.log(np.maximum(weights, 1e-300))).sum(-1)
        expected = {"weights": best, "entropy": entropy, "keyMass": weights.sum(0)}
        for name, values in expected.items():
            assert_three_digits(unpack(head["lists"], name), values)
        keys = unpack(head["lists"], "keys")
        np.testing.assert_array_equal(keys, np.where(best > 0, order, -1).ravel())
        assert head["measures"] == pytest.approx(
            {"entropy": entropy[1:].mean(), "first": weights[1:, 0].mean()}, abs=1e-4
        )
        assert head["map"]["block"] == ([2, 3] if kind == "statistics" else [1, 1])
        cells = merged(weights, *head["map"]["block"])
        if kind == "trace":
            cells = np.where(ALLOWED, cells, -np.inf)
        assert_three_digits(unpack(head["map"], "weights"), cells)


@pytest.mark.parametrize("kind", ["trace", "statistics"])
def test_maps_are_merged_until_they_fit(inputs, kind, monkeypatch):
    monkeypatch.setattr(_packing, "_TARGET_BYTES", 0)
    monkeypatch.setattr(_packing, "_LEAST_MAP_BYTES", 500)
    heads = data_of(plot.explore(inputs[kind]))["heads"]
    assert sum(len(text) for head in heads for text in head["map"]["arrays"].values()) <= 500
    height, width = heads[2]["map"]["block"]
    assert 3 < width < KEYS and QUERIES % height and KEYS % width, "the last blocks are smaller"
    expected = np.array(merged(inputs["array"][0, 2], height, width))
    blank = -np.inf if kind == "trace" else 0
    expected[np.equal(merged(ALLOWED, height, width), 0)] = blank
    np.testing.assert_allclose(unpack(heads[2]["map"], "weights"), expected, COARSE)


def test_a_trace_has_its_scores_in_the_map_and_for_the_listed_keys(inputs):
    head = data_of(plot.explore(inputs["trace"]))["heads"][1]
    keys = unpack(head["lists"], "keys").astype(int).reshape(QUERIES, -1)
    for stage in "raw", "scaled", "masked":
        scores = getattr(inputs["trace"], f"{stage}_scores")[0, 1]
        assert_three_digits(unpack(head["map"], stage), scores)
        listed = np.take_along_axis(scores, keys, -1)[keys >= 0]
        assert_three_digits(unpack(head["lists"], stage)[keys.ravel() >= 0], listed)


@pytest.mark.parametrize("coarse", [False, True])
def test_the_digits_that_the_page_prints_are_rounded_once(coarse, monkeypatch):
    if coarse:
        monkeypatch.setattr(_packing, "_MOST_FINE_CELLS", 0)
    weights = 10 ** np.random.default_rng(0).uniform(-4, 0, (90, 110))
    weights[0, :7] = 0, 1, 1e-300, 0.99951, 0.66549, 0.1499, np.nan
    stored = unpack(data_of(plot.explore(weights))["heads"][0]["map"], "weights")
    digits = ".0e" if coarse else ".2e"
    assert [format(x, digits) for x in stored.flat] == [format(x, digits) for x in weights.flat]
    np.testing.assert_allclose(stored, weights, COARSE)


@pytest.mark.parametrize(("later_key", "causal"), [(None, True), ((2, 3), False), ((2, 30), False)])
def test_a_merged_map_is_cut_at_the_diagonal_only_if_nothing_is_seen_past_it(later_key, causal):
    """Of 32 keys in blocks of 8, the later one is listed, or shows only in the map."""
    weights = np.tri(32) * np.exp(-np.arange(32) / 9)
    if later_key:
        weights[later_key] = 9 if later_key == (2, 3) else 1e-9
    weights /= weights.sum(-1, keepdims=True)
    order = np.argsort(-weights)[:, :2]
    best, zeros = np.take_along_axis(weights, order, -1), np.zeros(32)
    blocks = weights.reshape(4, 8, 4, 8).sum(-1).mean(1)
    fields = zeros, zeros, weights.sum(0), np.where(best > 0, order, -1), best, blocks
    (head,) = data_of(plot.explore(jattn.Statistics(*(x[None] for x in fields))))["heads"]
    assert head["seemsCausal"] == causal
    expected = np.arange(1, 33) if causal else [1, *[32] * 31]  # the first query lists all it reads
    np.testing.assert_array_equal(unpack(head["lists"], "endKey"), expected)


def test_measures_tell_three_kinds_of_head_apart():
    reads = [[0, 0, 0, 0, 0, 0], [0, 0, 1, 2, 3, 4], [0, 1, 2, 1, 2, 3]]
    heads = data_of(plot.explore(np.eye(6)[reads], queries="abcabc"))["heads"]
    found = [
        [head["measures"][name] for name in ("first", "previous", "induction")] for head in heads
    ]
    expected = [[1, 1 / 6, 0], [2 / 6, 5 / 6, 0], [1 / 6, 0, 1]]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_layers_keep_their_order_and_names():
    one, two = np.ones((1, 2, 3)), np.ones((2, 2, 3))
    sown = {"block_2": {"weights": (two,)}, "block_10": {"weights": (one, one)}}
    layers = [(each["name"], each["heads"]) for each in data_of(plot.explore(sown))["layers"]]
    assert layers == [("block_2/weights", 2), ("block_10/weights 0", 1), ("block_10/weights 1", 1)]
    assert data_of(plot.explore([one[0]]))["layers"] == [{"name": "layer 0", "heads": 1}]


def test_any_text_is_saved_unchanged(tmp_path):
    tokens = ["</script>", "<!--", "$data", '"&amp;', "猫🙂", "\ud800", "\0\r\n"]
    page = plot.explore({"</script>": np.eye(7)}, queries=iter(tokens))
    assert data_of(page)["queries"] == tokens
    page.save(tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text(encoding="utf-8") == document(page)


def test_tokens_may_be_bytes():
    tokens = [b" the", "猫".encode(), "猫".encode()[:2]]
    for given in tokens, np.array(tokens):
        page = plot.explore(np.eye(3), queries=given)
        assert data_of(page)["queries"] == [" the", "猫", r"\xe7\x8c"]
    assert data_of(plot.explore(np.eye(3), queries=b"a b"))["queries"] == ["a", " ", "b"]
    labels = plot.heads(np.eye(2), queries=[b"a", b"b"]).axes[0].get_yticklabels()
    assert [label.get_text() for label in labels] == ["a", "b"]


@pytest.mark.nnx
def test_what_nnx_captures_is_taken_as_it_is():
    from flax import nnx

    import jattn.nnx

    layer = jattn.nnx.MultiHeadAttention(HEADS, 6, sow_weights=True, rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).normal(size=(5, 6)).astype("f4")
    captured = nnx.capture(nnx.Sequential(layer), nnx.Intermediate)(x)
    variable = captured[1]["layers"][0]["attention_weights"]
    for given in captured, captured[1], variable:
        data = data_of(plot.explore(given))
        assert [each["heads"] for each in data["layers"]] == [HEADS]
        assert_three_digits(unpack(data["heads"][1]["map"], "weights"), variable.get_value()[0][1])


def huge(*shape):
    return np.broadcast_to(np.float32(0), shape)


@pytest.mark.parametrize(
    ("layers", "error", "message"),
    [
        ([], ValueError, "no layers"),
        ({"a": None}, TypeError, "NoneType for 'a'"),
        ([[0.5, 0.5]], TypeError, "array of weights.*float"),
        (np.array([["a"]]), TypeError, "array of numbers"),
        (np.ones(3), ValueError, "q_len, k_len"),
        (np.ones((2, 0, 3)), ValueError, "empty"),
        (-np.eye(2), ValueError, "negative.*softmax"),
        ([np.eye(2), np.eye(3)], ValueError, r"'layer 1' has \(3, 3\)"),
        (huge(9000, 2, 2), ValueError, "9,000 heads.*8,192.*fewer layers"),
        (huge(1, 300_000), ValueError, "300,000 tokens.*shorter"),
        ([huge(9, 16384, 16384)] * 30, ValueError, "limit is 20,000,000.*smaller top"),
    ],
)
def test_mistakes_are_named(layers, error, message):
    with pytest.raises(error, match=message):
        plot.explore(layers)


def test_labels_and_listed_keys_are_checked(inputs):
    with pytest.raises(ValueError, match="2 labels for 37 keys"):
        plot.explore(inputs["array"], keys="ab")
    statistics = inputs["statistics"]
    with pytest.raises(ValueError, match="top >= 1"):
        plot.explore(statistics.replace(top_keys=statistics.top_keys[..., :0]))


def test_heads_stretches_a_weight_map_over_its_tokens(inputs):
    panel = plot.heads(inputs["statistics"], example=1, keys=range(KEYS), mask=ALLOWED).axes[2]
    drawn = panel.images[0].get_array()
    np.testing.assert_allclose(drawn.filled(0), merged(inputs["array"][1, 2], 2, 3), 1e-5)
    np.testing.assert_array_equal(drawn.mask, np.equal(merged(ALLOWED, 2, 3), 0))
    assert panel.images[0].get_extent() == [-0.5, 13 * 3 - 0.5, 12 * 2 - 0.5, -0.5]
    assert panel.get_xlim() == (-0.5, KEYS - 0.5)


def test_only_the_figures_need_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    for name in [name for name in sys.modules if name.startswith("jattn.plot")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(jattn, "plot", plot)  # importing replaces it
    bare = importlib.import_module("jattn.plot")
    assert data_of(bare.explore(np.eye(2)))["lengths"] == [2, 2]
    with pytest.raises(ImportError, match=r"jattn\[plot\]"):
        bare.heads(np.eye(2))
