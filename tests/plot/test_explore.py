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
FINE, COARSE = 2**-11, 2**-4  # what the packing may round away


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


def unpack(part, name):
    planes = np.frombuffer(zlib.decompress(base64.b64decode(part["arrays"][name])), np.uint8)
    return np.frombuffer(planes.reshape(4, -1).T.tobytes(), "<f4").reshape(part.get("shape", -1))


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
            np.testing.assert_allclose(unpack(head["lists"], name), values.ravel(), FINE)
        keys = unpack(head["lists"], "keys")
        np.testing.assert_array_equal(keys, np.where(best > 0, order, -1).ravel())
        assert head["measures"] == pytest.approx(
            {"entropy": entropy[1:].mean(), "first": weights[1:, 0].mean()}, abs=1e-4
        )
        assert head["map"]["block"] == ([2, 3] if kind == "statistics" else [1, 1])
        cells = merged(weights, *head["map"]["block"])
        if kind == "trace":
            cells = np.where(ALLOWED, cells, -np.inf)
        np.testing.assert_allclose(unpack(head["map"], "weights"), cells, FINE)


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
        np.testing.assert_allclose(unpack(head["map"], stage), scores, FINE)
        listed = np.take_along_axis(scores, keys, -1)[keys >= 0]
        np.testing.assert_allclose(unpack(head["lists"], stage)[keys.ravel() >= 0], listed, FINE)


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
