"""What the page shows is true."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

import jattn
from jattn import plot
from jattn.plot import _packing
from tests.browser.inputs import WEIGHTS, WORDS, softmax
from tests.browser.reading import (
    RECORD_TEXT,
    color,
    in_view,
    map_texts,
    press,
    table,
    token,
    tooltip,
    zoom_in,
)


def legend_grey(tab):
    style = "key => getComputedStyle(key, '::before').backgroundColor"
    return tuple(map(int, re.findall(r"\d+", tab.locator("#blank-key").evaluate(style))))


@pytest.mark.parametrize("large", [False, True])
def test_a_cell_prints_only_true_digits(show, large, monkeypatch):
    if large:
        monkeypatch.setattr(_packing, "_MOST_FINE_CELLS", 0)
    weights = softmax(3 * np.random.default_rng(0).normal(size=(12, 12)))
    weights[0] = [0.66549, 0.33441, *np.geomspace(1e-6, 1e-9, 10)]
    tab = show(plot.explore(weights))
    tab.evaluate(RECORD_TEXT)
    zoom_in(tab, 1)
    press(tab, *["ArrowUp", "ArrowLeft"] * 6)
    assert in_view(tab) == [0, 5, 0, 5]
    cells = {(int(6 * y), int(6 * x)): text for text, y, x in map_texts(tab) if min(x, y) > 0}
    assert len(cells) == 36
    for (query, key), text in cells.items():
        is_coarse = large and key not in np.argsort(-weights[query])[:8]
        true = format(weights[query, key], ".0e" if is_coarse else ".2e")
        assert (text[0] == "≈", float(text.lstrip("≈"))) == (is_coarse, float(true))
    assert large == any("≈" in text for text in cells.values())
    for query, key in (0, 0), min(cells, key=lambda cell: cells[cell][0] != "≈"):
        assert tooltip(tab, (query + 0.5) / 6, (key + 0.5) / 6).endswith(f": {cells[query, key]}")
    assert cells[0, 0] == "0.665"


def test_no_number_is_cut_by_the_maps_edge(show):
    tab = show(plot.explore(np.full((12, 12), 0.00364)))
    tab.evaluate(RECORD_TEXT)
    zoom_in(tab, 1)
    press(tab, *["ArrowLeft"] * 6, *["ArrowRight"] * 2)
    assert in_view(tab)[2:] == [2, 8]  # 2.4 to 8.4
    columns = {round(6 * x + 1.9) for _, y, x in map_texts(tab) if y > 0 and x > -0.005}
    assert columns == {3, 4, 5, 6, 7}


def evenly_causal(length, block):
    """The statistics of a head in which each query spreads its weight over all the keys so far."""
    counts, ranks = np.arange(1, length + 1)[:, None], np.arange(8)
    in_block = np.clip(counts - np.arange(0, length, block), 0, block) / counts
    fields = (
        np.log(counts[:, 0]),
        np.zeros(length),
        np.cumsum(1 / counts[::-1])[::-1],
        np.where(ranks < counts, counts - 1 - ranks, -1),
        (ranks < counts) / counts,
        in_block.reshape(-1, block, length // block).mean(1),
    )
    return jattn.Statistics(*(field[None] for field in fields))


@pytest.mark.parametrize("doublings", [8, 10])
def test_merged_cells_leave_the_future_of_a_long_text_blank(show, doublings):
    tab = show(plot.explore(evenly_causal(16384, 64)))
    zoom_in(tab, doublings)
    assert min(in_view(tab)) >= 16384 - 64, "one merged cell fills the view"
    for down, across in (0.1, 0.9), (0.3, 0.45), (0.8, 0.97):
        assert color(tab, down, across) == legend_grey(tab)
    assert color(tab, 0.9, 0.2) != legend_grey(tab)
    assert "weight: 0, if causal" in tooltip(tab, 0.1, 0.9)
    expect(tab.locator("#merged")).to_contain_text("drawn as causal")


def test_merged_cells_keep_to_both_edges_of_a_window(show, monkeypatch):
    monkeypatch.setattr(_packing, "_LARGEST_SIDE", 3)
    tab = show(plot.explore((np.tri(96) - np.tri(96, k=-12)) / 12))
    expect(tab.locator("#merged")).to_contain_text("each sums 32 keys")
    blank = [
        color(tab, 60.5 / 96, (key + 0.5) / 96) == legend_grey(tab) for key in (47, 49, 59, 62)
    ]
    assert blank == [True, False, False, True]
    assert "weight: 0\n" in tooltip(tab, 60.5 / 96, 47.5 / 96)


def assert_tooltip_is_true(tab, weights, down, across):
    _, query, _, _, key, _, _, weight = tooltip(tab).split()
    assert float(weight) == float(f"{weights[int(query), int(key)]:.2e}")
    top, bottom, left, right = in_view(tab)
    assert abs(top + down * (bottom + 1 - top) - 0.5 - int(query)) <= 1.5
    assert abs(left + across * (right + 1 - left) - 0.5 - int(key)) <= 1.5


def test_the_tooltip_follows_the_head_and_the_view(tab):
    tooltip(tab, 0.81, 0.21)
    press(tab, "]")
    assert_tooltip_is_true(tab, WEIGHTS[0, 1], 0.81, 0.21)
    zoom_in(tab, 1)
    assert_tooltip_is_true(tab, WEIGHTS[0, 1], 0.81, 0.21)
    press(tab, "0", "[")
    assert_tooltip_is_true(tab, WEIGHTS[0, 0], 0.81, 0.21)


def test_after_back_the_controls_say_what_is_applied(tab):
    tab.get_by_label("Sort by").select_option("entropy, highest first")
    tab.get_by_label("Log scale", exact=True).uncheck()
    tab.goto("about:blank")
    tab.go_back(wait_until="commit")  # a page that the browser kept does not load again
    tab.wait_for_function("() => document.readyState === 'complete' && window.map")
    table(tab)
    names = tab.locator(".thumbnail").evaluate_all("all => all.map(each => each.title)")
    assert (tab.get_by_label("Sort by").input_value() == "layer") == (names == sorted(names))
    is_log = tab.locator("#map-scale span").first.inner_text() != "0"
    assert tab.get_by_label("Log scale", exact=True).is_checked() == is_log


@pytest.mark.parametrize("large", [False, True])
def test_the_facts_agree_with_the_table_at_every_stage(show, trace, large, monkeypatch):
    if large:
        monkeypatch.setattr(_packing, "_MOST_FINE_CELLS", 0)
    tab = show(plot.explore(trace))
    token(tab, 1).click()
    for stage, column in enumerate([2, 3, 4, 4]):
        tab.locator(".stage").nth(stage).click()
        largest = max(row[column] for row in table(tab))
        facts = tab.locator("#readout p.quiet").inner_text()
        assert float(re.search(r"largest \D*score (\S+)", facts)[1]) == largest
        assert ("among the listed" in facts) == (large and stage < 3)


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_no_score_looks_masked(show, trace, theme):
    scores = np.linspace(-1, 1, 60, dtype="f4").reshape(1, 1, 60)
    steps = dict.fromkeys(["raw_scores", "scaled_scores", "masked_scores"], scores)
    tab = show(plot.explore(trace.replace(weights=softmax(scores), **steps)))
    if theme == "dark":
        tab.get_by_label("Light or dark").click()
    tab.locator(".stage").nth(2).click()
    colors = np.array([color(tab, 0.5, (key + 0.5) / 60) for key in range(18, 42)])
    assert np.linalg.norm(colors - legend_grey(tab), axis=-1).min() > 30


HEBREW = ["אחת", "שתיים", "שלוש", "ארבע", "חמש", "שש", "שבע"]


def test_right_to_left_text_is_in_order(show):
    tab = show(plot.explore(np.eye(7), queries=HEBREW))
    token(tab, 3).click()
    table(tab)
    lefts = tab.locator("#readout tbody th").evaluate(
        """(cell, words) => {
            const texts = [...cell.querySelectorAll("span, button")].map(each => each.firstChild);
            return words.map(word => {
                const node = texts.find(text => text.data.includes(word)), range = new Range();
                range.setStart(node, node.data.indexOf(word));
                range.setEnd(node, node.data.indexOf(word) + word.length);
                return range.getBoundingClientRect().left;
            });
        }""",
        HEBREW,
    )
    assert lefts == sorted(lefts, reverse=True)
    press(tab, "ArrowLeft")
    expect(tab.locator("[aria-selected]")).to_have_text(HEBREW[4])


@pytest.mark.parametrize(
    ("tokens", "text"),
    [
        (["we", "love", "New York", "in", "June"], "we love New York in June"),
        (["we", "love", " rain", "in", "June"], "we love rain in June"),
        (["we", " lo", "ve", " rain", "."], "we love rain."),
        ("we do", "we do"),
    ],
    ids=["phrase", "stray space", "pieces", "letters"],
)
def test_words_stay_apart_and_pieces_together(show, tokens, text):
    tab = show(plot.explore(np.eye(5), queries=tokens))
    assert tab.locator("#queries").text_content().strip() == text
    token(tab, 1).click()
    table(tab)
    assert tab.locator("#readout tbody th").text_content().replace("␣", " ").strip() == text


def test_tokens_given_as_bytes_show_their_text(show):
    tab = show(plot.explore(WEIGHTS[0], queries=[word.encode() for word in WORDS]))
    assert tab.locator("#queries").text_content() == "".join(WORDS)
