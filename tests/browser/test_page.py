"""`plot.explore`'s page does its jobs, judged by its text and its pixels."""

import functools
import json
import re

import jax
import numpy as np
import pytest
from playwright.sync_api import expect

import jattn
from jattn import masks, plot
from jattn.plot import _packing
from tests.browser.inputs import HOSTILE, WEIGHTS, WORDS, looking_back, softmax
from tests.browser.reading import (
    assert_lists,
    color,
    in_view,
    listed,
    place,
    press,
    table,
    token,
    tooltip,
)

LOWEST, HIGHEST, BLANK, MAGENTA = (255, 254, 245), (20, 28, 94), (210, 208, 208), (255, 0, 200)


def test_a_thumbnail_opens_its_head(tab):
    expect(tab.locator("#summary")).to_have_text("2 layers · 6 heads · 40 tokens")
    expect(tab.locator("#merged")).to_be_empty()
    assert_lists(tab, WEIGHTS[0, 0, -1])
    pictures = tab.locator(".thumbnail canvas").evaluate_all("all => all.map(c => c.toDataURL())")
    assert len(set(pictures)) == 6
    tab.get_by_label("layer 1, head 2").click()
    expect(tab.locator("h1")).to_have_text("layer 1, head 2")
    assert_lists(tab, WEIGHTS[1, 2, -1])


def test_pointing_shows_a_tokens_keys_and_a_click_keeps_them(tab):
    token(tab, 17).click()
    token(tab, 4).hover()
    assert_lists(tab, WEIGHTS[0, 0, 4])
    best = int(WEIGHTS[0, 0, 4].argmax())
    assert table(tab)[0][0] == f"␣w{best}"
    expect(tab.locator("#readout tbody th").first).to_contain_text(f"␣w{best} w{best + 1}")
    expect(token(tab, best)).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    expect(token(tab, 5)).to_have_class("masked")
    tab.locator("h1").hover()
    assert_lists(tab, WEIGHTS[0, 0, 17])

    key = int(WEIGHTS[0, 0, 30].argmax())
    *names, weight = tooltip(tab, 30.5 / 40, (key + 0.5) / 40).split()
    assert names == ["query", "30", "␣w30", "key", str(key), f"␣w{key}", "weight:"]
    assert float(weight) == pytest.approx(WEIGHTS[0, 0, 30, key], rel=6e-3)
    assert_lists(tab, WEIGHTS[0, 0, 30])


def test_zoom_keeps_the_cell_under_the_pointer_and_dragging_pans(tab):
    cell = tooltip(tab, 30.5 / 40, 10.5 / 40)
    for _ in range(3):
        tab.mouse.wheel(0, -120)
    expect(tab.locator("#map")).to_have_attribute("aria-label", re.compile("queries 21 to 33"))
    assert in_view(tab) == [21, 33, 7, 18]  # 40 / 2 ** 1.8 tokens each way
    assert tooltip(tab, 30.5 / 40, 10.5 / 40) == cell
    tab.mouse.down()
    tab.mouse.move(*place(tab, 30.5 / 40, 10.5 / 40 + 0.5), steps=2)
    tab.mouse.up()
    assert in_view(tab) == [21, 33, 1, 13]
    tab.get_by_text("Fit").click()
    assert in_view(tab) == [0, 39, 0, 39]


def test_heads_are_sorted_by_entropy_and_by_the_first_key(tab):
    entropy = -(WEIGHTS * np.log(np.maximum(WEIGHTS, 1e-300))).sum(-1).mean(-1)
    orders = {"entropy, lowest first": entropy, "entropy, highest first": -entropy}
    orders["weight on the first key"] = -WEIGHTS[..., 0].mean(-1)
    for label, values in (orders | {"layer": np.arange(6)}).items():
        tab.get_by_label("Sort by").select_option(label)
        shown = tab.locator(".thumbnail").evaluate_all("all => all.map(each => each.title)")
        assert shown == [f"layer {i // 3}, head {i % 3}" for i in np.argsort(values.ravel())]


def test_the_keyboard_reaches_heads_map_and_text(tab):
    def tab_to(selector):
        for _ in range(15):
            tab.keyboard.press("Tab")
            if tab.locator(f"{selector}:focus").count():
                return
        pytest.fail(f"Tab does not reach {selector}")

    tab_to(".thumbnail")
    press(tab, "ArrowDown", "ArrowRight")
    expect(tab.locator("h1")).to_have_text("layer 1, head 1")
    tab_to("#map")
    press(tab, "+", "+", *["ArrowUp", "ArrowLeft"] * 20, "ArrowRight")
    assert in_view(tab) == [0, 9, 2, 11]
    tab_to("#queries")
    press(tab, "Home", "ArrowRight", "ArrowRight", "ArrowRight", "ArrowLeft", "]")
    assert_lists(tab, WEIGHTS[1, 2, 2])
    press(tab, "ArrowDown")
    above, below = token(tab, 2).bounding_box(), tab.locator("[aria-selected]").bounding_box()
    assert 0 < below["y"] - above["y"] < 2 * above["height"]
    press(tab, "End")
    assert_lists(tab, WEIGHTS[1, 2, 39])
    assert in_view(tab)[1] == 39, "the map follows the query"


def test_small_zero_and_nan_cells_differ_and_the_log_switch_brings_out_the_small(show):
    weights = np.eye(40, dtype="f4")
    weights[20, :3] = 1e-8, 0.03, np.nan
    tab = show(plot.explore(weights))
    small, faint, nan, zero, one = ((20.5 / 40, (key + 0.5) / 40) for key in (0, 1, 2, 3, 20))
    colors = [color(tab, *cell) for cell in (small, nan, zero, one)]
    assert colors == [LOWEST, MAGENTA, BLANK, HIGHEST]
    expect(tab.get_by_text("NaN or infinite")).to_be_visible()
    on_log_scale = color(tab, *faint)
    tab.get_by_label("Log scale", exact=True).uncheck()
    assert sum(on_log_scale) + 200 < sum(color(tab, *faint))
    assert tab.locator("#map-scale span").all_inner_texts() == ["0", "0.5", "1"]


@pytest.mark.parametrize("large", [False, True])
def test_a_trace_steps_through_its_stages(show, trace, large, monkeypatch):
    if large:
        monkeypatch.setattr(_packing, "_MOST_FINE_CELLS", 0)
    tab = show(plot.explore(trace, queries="abcde"))
    token(tab, 2).click()
    stages = trace.raw_scores, trace.scaled_scores, trace.masked_scores, trace.weights
    rows = np.array([stage[0, 2] for stage in stages])
    for index, name in enumerate(["raw scores", "scaled", "masked", "weights"]):
        tab.get_by_role("button", name=f"{index + 1}. {name}").click()
        readable_only = large or name == "weights"
        keys = np.argsort(-rows[index, : 3 if readable_only else 5], kind="stable")
        expected = np.column_stack([keys, rows.T[keys]])
        np.testing.assert_allclose([row[1:] for row in table(tab)], expected, rtol=6e-3)
        assert (color(tab, 0.03, 0.97) == BLANK) == (large or index >= 2)
        says_partial = "only for the listed keys" in tab.locator("#stage-meaning").inner_text()
        assert says_partial == (large and name != "weights")
    assert color(tab, 3.2 / 5, 1.2 / 5) == LOWEST
    assert tooltip(tab, 0.1, 0.9).endswith("masked")


def test_latent_layers_work_like_any_other(show):
    sizes = {"latent_rank": 7, "d_k": 6, "d_rope": 4, "d_v": 5}
    indexer = {"index_top": 3, "index_heads": 2, "index_d_k": 8}
    layer = jattn.LatentAttention(2, **sizes, **indexer, rope=jattn.Rope("half"), sow_weights=True)
    x = np.random.default_rng(0).normal(size=(9, 11)).astype("f4")

    @jax.jit
    def run():
        params = {"params": layer.init(jax.random.key(0), x)["params"]}
        apply = functools.partial(layer.apply, params, x, mask=masks.causal())
        _, sown = apply(mutable="intermediates")
        return [apply(method="trace"), apply(method="statistics"), sown]

    trace, *_ = layers = jax.device_get(run())
    scores = trace.q[0, 8].astype("f8") @ trace.k[0].T / 10**0.5
    weights = softmax(np.where(trace.mask[0, 8], scores, -np.inf))
    assert np.count_nonzero(weights) == 3
    tab = show(plot.explore(layers, queries=WORDS[:9]))
    expect(tab.locator("#summary")).to_have_text("3 layers · 6 heads · 9 tokens")
    assert tooltip(tab, 8.5 / 9, (weights.argmin() + 0.5) / 9).endswith("masked")
    for _ in layers:
        assert [(row[1], row[-1]) for row in table(tab)] == listed(weights)
        press(tab, "]", "]")


def test_a_long_text_is_merged_and_zooming_shows_single_weights(show):
    length, back = 12000, 9700
    statistics = looking_back(length, back, block=300)
    tab = show(plot.explore(statistics, queries=[f" w{index}" for index in range(length)]))
    expect(tab.locator("#merged")).to_contain_text("each sums 300 keys and averages 300 queries")
    expect(token(tab, length - 1)).to_be_in_viewport()
    assert tooltip(tab, 0.04, 0.01).endswith("queries 300–599 on keys 0–299: 1.00")  # noqa: RUF001
    tab.locator("h1").hover()
    assert table(tab) == [("␣w2299", 2299, 1)]
    tab.locator("#readout button").click()
    expect(token(tab, 2299)).to_be_in_viewport()
    for _ in range(11):
        tab.get_by_label("Zoom in").click()
    first_query, _, first_key, _ = in_view(tab)
    assert first_query > 11990 and first_key > 2290
    (across,) = [x for x in np.arange(0.04, 1, 1 / 6) if color(tab, 0.55, x) == HIGHEST]
    query, key, weight, _ = tooltip(tab, 0.55, across).splitlines()
    assert int(query.split()[1]) - int(key.split()[1]) == back and weight == "weight: 1.00"


def test_cross_attention_shows_both_texts(show):
    weights = softmax(np.random.default_rng(0).normal(size=(2, 3, 5)))
    tab = show(plot.explore(weights, queries=["le", "chat", "dort"], keys="abcde"))
    expect(tab.locator("#queries")).to_have_text("le chat dort")
    token(tab, 1).hover()
    assert_lists(tab, weights[0, 1])
    expect(token(tab, int(weights[0, 1].argmax()), "keys")).to_have_css(
        "color", "rgb(255, 255, 255)"
    )


def test_tokens_are_text(show):
    tokens = [*HOSTILE, "猫が", "👩‍🔬", "  ", "a\n\nb", "\u202e\x1b", "", "$script"]
    tab = show(plot.explore({HOSTILE[1]: np.eye(len(tokens))}, queries=tokens))
    shown = [*tokens[:7], "a↵\n↵\nb", "\\u202e\\u001b", "▫", "$script"]
    assert tab.locator("#queries span").all_text_contents() == shown
    assert token(tab, 8).bounding_box()["y"] > token(tab, 6).bounding_box()["y"] + 30
    expect(tab.locator("h1")).to_have_text(f"{HOSTILE[1]}, head 0")
    for position, label in (1, "<img src=x onerror=aler…"), (6, "␣␣"):
        token(tab, position).dispatch_event("click")
        assert table(tab)[0][0] == label
    assert "<img" in tooltip(tab, 1.5 / 11, 1.5 / 11)
    assert tab.locator("img").count() == 0 and tab.locator("script").count() == 2


def test_two_pages_in_a_dark_notebook_that_runs_no_output_scripts(show):
    pages = [plot.explore(each, queries=[*HOSTILE, *WORDS[4:]]) for each in WEIGHTS]
    outputs = json.dumps("".join(page._repr_html_() for page in pages)).replace("<", "\\u003c")
    tab = show(
        '<meta charset="utf-8"><body data-jp-theme-light="false" style="width: 900px">'
        f"<script>document.body.innerHTML = {outputs}</script>",
    )
    first, second = tab.frames[1:]
    second.get_by_label("head 2").click()
    token(second, 20).click()
    assert_lists(second, WEIGHTS[1, 2, 20])
    first.locator("#zoom-in").hover()
    assert_lists(first, WEIGHTS[0, 0, 39])
    expect(first.locator("body")).to_have_css("background-color", "rgb(21, 23, 28)")

    first.locator("#map").hover()
    before = tab.evaluate("scrollY")
    tab.mouse.wheel(0, 100)
    tab.wait_for_function(f"scrollY > {before}")  # the notebook keeps its wheel
    assert in_view(first) == [0, 39, 0, 39]


def test_a_narrow_window_and_either_theme(tab):
    tab.set_viewport_size({"width": 360, "height": 700})
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360
    assert tab.locator("#map").bounding_box()["width"] > 300
    tab.emulate_media(color_scheme="dark")
    expect(tab.locator("body")).to_have_css("background-color", "rgb(21, 23, 28)")
    assert max(color(tab, 0.1, 0.9)) < 60
    tab.get_by_label("Light or dark").click()
    assert color(tab, 0.1, 0.9) == BLANK
