"""Reads a page as a person does: its table, its tooltip, and the colours and text on its map."""

import re

import numpy as np

from benchmarks.page import wait_until_drawn

PATIENCE = 120  # seconds that any one step may take on a busy machine

READ_TABLE = """() => [...document.querySelectorAll("#readout tbody tr")].map(
    row => [...row.querySelectorAll("button, td")].map(cell => cell.textContent))"""

# The cells are the opaque rectangle at the map's lower right.
FIND_CELLS = """() => {
    const {width, height} = map, copy = new OffscreenCanvas(width, height).getContext("2d");
    copy.drawImage(map, 0, 0);
    const {data} = copy.getImageData(0, 0, width, height);
    const opaque = (x, y) => data[4 * (y * width + x) + 3] === 255;
    let [left, right, bottom] = [0, 0, height];
    while (right - left < 50 && --bottom > 0) { // a letter's strokes are shorter
        for (right = width - 1; right > 0 && !opaque(right, bottom); ) right--;
        for (left = right; left > 0 && opaque(left - 1, bottom); ) left--;
    }
    let top = bottom;
    while (top > 0 && opaque(right, top - 1)) top--;
    const box = map.getBoundingClientRect();
    const [x, y, across, down] = [left, top, right + 1 - left, bottom + 1 - top].map(
        pixels => pixels / devicePixelRatio);
    return [box.x + x, box.y + y, across, down];
}"""

READ_COLOR = """([x, y]) => {
    const box = map.getBoundingClientRect(), copy = new OffscreenCanvas(1, 1).getContext("2d");
    copy.drawImage(map, ...[box.x - x, box.y - y].map(at => Math.round(at * devicePixelRatio)));
    return [...copy.getImageData(0, 0, 1, 1).data.slice(0, 3)];
}"""

# Keeps the text of the map's last drawing, which starts by scaling the canvas and then writes.
RECORD_TEXT = """() => {
    const canvas = CanvasRenderingContext2D.prototype, {scale, fillText} = canvas;
    canvas.scale = function (...sizes) {
        this.texts = [];
        scale.apply(this, sizes);
    };
    canvas.fillText = function (text, x, y, ...rest) {
        const at = this.getTransform().transformPoint({x, y}), box = map.getBoundingClientRect();
        this.texts.push([String(text), box.x + at.x, box.y + at.y]);
        window.texts = this.texts;
        fillText.call(this, text, x, y, ...rest);
    };
}"""


def table(tab):
    """The rows under the text: a key's label, and then its numbers."""
    wait_until_drawn(tab)
    return parse_table(tab.evaluate(READ_TABLE))


def parse_table(rows):
    return [(label, *(float(x.replace("∞", "inf")) for x in rest)) for label, *rest in rows]


def listed(row):
    """The positions and three-digit weights that the table should show for a row of weights."""
    keys = np.argsort(-row)[: min(8, np.count_nonzero(row))]
    return [(key, float(f"{row[key]:.2e}")) for key in keys]


def assert_lists(tab, row):
    assert [numbers[1:] for numbers in table(tab)] == listed(row)


def token(tab, position, text="queries"):
    return tab.locator(f"#{text} span").nth(position)


def in_view(tab):
    """The first and last query, and the first and last key."""
    wait_until_drawn(tab)
    return [int(x) for x in re.findall(r"\d+", tab.evaluate("() => map.ariaLabel"))]


def cells_box(tab):
    """The left, top, width and height of the map's cells, in the page's own window."""
    wait_until_drawn(tab)
    return tab.evaluate(FIND_CELLS)


def place(tab, down, across):
    """The point at these fractions of the map."""
    left, top, width, height = cells_box(tab)
    return left + across * width, top + down * height


def color(tab, down, across):
    return tuple(tab.evaluate(READ_COLOR, place(tab, down, across)))


def tooltip(tab, *fractions):
    """Its text, after pointing at these fractions of the map if they are given."""
    if fractions:
        tab.mouse.move(*place(tab, *fractions))
    wait_until_drawn(tab)
    return tab.locator("#tooltip").inner_text() if tab.locator("#tooltip").is_visible() else None


def press(tab, *keys):
    for key in keys:
        tab.keyboard.press(key)


def zoom_in(tab, doublings):
    tab.locator("#map").focus()
    press(tab, *"+" * doublings)


def map_texts(tab):
    """Each text drawn since `RECORD_TEXT` ran, with its place as fractions: down and across."""
    left, top, width, height = cells_box(tab)
    return [(text, (y - top) / height, (x - left) / width) for text, x, y in tab.evaluate("texts")]
