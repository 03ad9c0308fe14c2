"""Any position, head or number is within reach: by pointer, keyboard or touch, in any window."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from jattn import plot
from tests.browser.inputs import WEIGHTS, WORDS, looking_back, random_weights, softmax
from tests.browser.reading import (
    RECORD_TEXT,
    assert_lists,
    cells_box,
    in_view,
    map_texts,
    place,
    press,
    table,
    token,
    tooltip,
    zoom_in,
)


def shows(tab, query, key):
    top, bottom, left, right = in_view(tab)
    return top <= query <= bottom and left <= key <= right


def go_to(tab, field, position):
    box = tab.get_by_role("spinbutton", name=field)
    assert box.count() == 1
    box.fill(str(position))
    box.press("Enter")


def test_typing_a_position_goes_there(show):
    tab = show(plot.explore(looking_back(6000, 700, block=100)))
    zoom_in(tab, 9)
    go_to(tab, "query", 4321)
    assert table(tab) == [("#3621", 3621, 1)] and shows(tab, 4321, 3621)
    expect(token(tab, 4321)).to_be_in_viewport()
    go_to(tab, "key", 17)
    assert shows(tab, 4321, 17)
    expect(token(tab, 17)).to_be_in_viewport()
    go_to(tab, "query", 10**9)
    assert shows(tab, 5999, 17)
    expect(tab.get_by_label("Go to query")).to_have_value("5999")


def test_the_axes_keep_their_numbers_beside_the_tokens(tab):
    tab.evaluate(RECORD_TEXT)
    for _ in range(2):
        zoom_in(tab, 1)
        view = np.reshape(in_view(tab), (2, 2))
        for axis, (first, last) in enumerate(view):
            labels = [(text, at[axis]) for text, *at in map_texts(tab) if at[1 - axis] < 0]
            assert f"␣w{first + 1}" in dict(labels)
            numbers = [(int(text), at) for text, at in labels if text.isdigit()]
            assert len(numbers) >= 2
            for number, at in numbers:
                assert abs(first + at * (last + 1 - first) - 0.5 - number) <= 1


def test_clicking_a_token_moves_a_zoomed_map_to_what_it_reads(show):
    tab = show(plot.explore(looking_back(200, 3, block=1)))
    zoom_in(tab, 4)
    token(tab, 60).click()
    assert shows(tab, 60, 57)


def key_total(tab):
    table(tab)
    found = re.search(r"at (\d+) gets a total weight of (\S+)", tab.locator("main").inner_text())
    return found and (int(found[1]), float(found[2]))


def test_a_keys_total_weight_is_a_number(show, tab):
    token(tab, 6).hover()
    assert key_total(tab) == (6, float(f"{WEIGHTS[0, 0, :, 6].sum():.2e}"))
    tooltip(tab, 30.5 / 40, 11.5 / 40)
    assert key_total(tab) == (11, float(f"{WEIGHTS[0, 0, :, 11].sum():.2e}"))

    weights = softmax(np.random.default_rng(0).normal(size=(3, 5)))
    tab = show(plot.explore(weights, queries="abc", keys="vwxyz"))
    token(tab, 3, "keys").click()
    press(tab, "ArrowLeft")
    assert key_total(tab) == (2, float(f"{weights[:, 2].sum():.2e}"))


def test_going_to_a_cell_gives_its_value(tab):
    go_to(tab, "query", 30)
    go_to(tab, "key", 11)
    expect(tab.locator("main")).to_contain_text("from query 30, weight: ")
    shown = re.search(r"from query 30, weight: (\S+)", tab.locator("main").inner_text())
    assert float(shown[1]) == float(f"{WEIGHTS[0, 0, 30, 11]:.2e}")


def open_head(tab):
    table(tab)
    return tab.locator("h1").inner_text()


def test_the_keyboard_is_at_the_top_head_after_sorting(show):
    weights = random_weights(8, 9, 6, 6)
    tab = show(plot.explore(list(weights)))
    order = np.argsort(-weights[..., 0].mean(-1).ravel())
    top, bottom = (f"layer {index // 9}, head {index % 9}" for index in order[[0, -1]])
    tab.get_by_label("Sort by").focus()
    tab.get_by_label("Sort by").select_option("weight on the first key")
    for _ in range(3):
        if not tab.locator(".thumbnail:focus").count():
            press(tab, "Tab")
    assert tab.locator(":focus").get_attribute("title") == open_head(tab) == top
    press(tab, "End")
    assert open_head(tab) == bottom
    press(tab, "Home")
    assert open_head(tab) == top


def test_the_arrows_go_one_line_from_a_token_that_wraps(show):
    """A line's first token leaves its leading space at the end of the line before."""
    tab = show(plot.explore(np.eye(90), queries=[f" word{index}" for index in range(90)]))
    words = "all => all.map(span => [...span.getClientRects()].at(-1).top)"
    tops = tab.locator("#queries span").evaluate_all(words)
    line_starts = np.unique(tops, return_index=True)[1][:5].tolist()
    token(tab, 0).click()
    for key, expected in ("ArrowDown", line_starts[1:]), ("ArrowUp", line_starts[-2::-1]):
        for position in expected:
            press(tab, key)
            assert tab.locator("[aria-selected]").text_content() == f" word{position}"


@pytest.mark.parametrize(
    "size", [(1280, 800), (1100, 800), (640, 800), (844, 390), (360, 700)], ids=str
)
def test_a_traces_map_and_key_names_fit_in_any_window(show, trace, size):
    tab = show(plot.explore(trace, queries=[" quick", " brown", " foxes", " jump", " over"]), *size)
    assert tab.locator("#map").bounding_box()["height"] > 250
    assert min(cells_box(tab)[2:]) > 180
    for name in tab.locator("#readout .context").all():
        needed = name.locator("button").evaluate("button => button.scrollWidth")
        assert name.bounding_box()["width"] >= needed > 30
    for whole in "html", "#readout":
        assert tab.locator(whole).evaluate("box => box.scrollWidth <= box.clientWidth")


@pytest.fixture
def touch(show):
    """A phone's page, and a function that puts fingers at fractions of the map, or lifts them."""
    tab = show(plot.explore(WEIGHTS[0], queries=WORDS), 400, 900, has_touch=True, is_mobile=True)
    session = tab.context.new_cdp_session(tab)

    def send(kind, *fingers):
        points = [
            dict(zip("xy", place(tab, *at), strict=True), id=i) for i, at in enumerate(fingers)
        ]
        session.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
        tab.evaluate(
            "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
        )

    return tab, send


def test_a_tap_shows_a_value(touch):
    tab, _ = touch
    tab.touchscreen.tap(*place(tab, 30.5 / 40, 4.5 / 40))
    expect(tab.locator("[aria-selected]")).to_have_text("w30")
    assert tooltip(tab), "it is gone"
    assert float(tooltip(tab).split()[-1]) == float(f"{WEIGHTS[0, 0, 30, 4]:.2e}")
    tab.locator("h1").tap()
    assert tooltip(tab) is None


def test_a_pinch_zooms_about_the_fingers(touch):
    tab, send = touch
    for start, end, view in (0.125, 0.25, [10, 30]), (0.2, 0.4, [15, 25]):
        send("Start", (0.5, 0.5 - start), (0.5, 0.5 + start))
        for reach in np.linspace(start, end, 4)[1:]:
            send("Move", (0.5, 0.5 - reach), (0.5, 0.5 + reach))
        send("End")
        np.testing.assert_allclose(in_view(tab), np.array(view * 2) - 0.5, atol=1)
    assert tab.evaluate("visualViewport.scale") == 1
    assert_lists(tab, WEIGHTS[0, 0, 39])  # no finger has picked a query


@pytest.fixture(scope="module")
def many_heads():
    return plot.explore(list(random_weights(30, 9, 20, 20)))


def test_a_double_click_in_the_expanded_heads_only_opens_one(show, many_heads):
    tab = show(many_heads)
    x, y = place(tab, 0.5, 0.2)
    tab.get_by_text("Expand").click()
    boxes = "all => all.map(each => [each.title, each.getBoundingClientRect().toJSON()])"
    name, box = min(
        tab.locator(".thumbnail").evaluate_all(boxes),
        key=lambda each: np.hypot(each[1]["x"] - x, each[1]["y"] - y),
    )
    tab.mouse.dblclick(box["x"] + 9, box["y"] + 9)
    assert open_head(tab) == name
    assert in_view(tab) == [0, 19, 0, 19]
    assert tab.locator("[aria-selected]").text_content() == "19"
    tab.mouse.dblclick(x, y)
    assert in_view(tab) != [0, 19, 0, 19], "the next double click counts"


def test_escape_closes_the_expanded_heads(tab):
    tab.get_by_text("Expand").click()
    assert tab.locator("#map").is_hidden()
    press(tab, "Escape")
    assert tab.locator("#map").is_visible()


def test_a_head_opened_from_the_expanded_ones_is_in_sight_on_a_phone(show, many_heads):
    tab = show(many_heads, 400, 700)
    tab.get_by_text("Expand").click()
    tab.get_by_label("layer 29, head 4").click()
    assert open_head(tab) == "layer 29, head 4"
    assert tab.locator("h1").bounding_box()["y"] > 0 and tab.evaluate("scrollY") == 0
    expect(tab.get_by_label("layer 29, head 4")).to_be_in_viewport()
