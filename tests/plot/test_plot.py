"""Plots, judged by the pixels that they put on the canvas."""

import io

import jax
import matplotlib
import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg

import jattn
from jattn import masks, plot

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

GREY, WHITE, BLUE, MAGENTA = (212, 212, 212), (255, 255, 255), (49, 104, 142), (255, 0, 200)
LOWEST, HIGHEST = (68, 1, 84), (253, 231, 36)
WEIGHTS = np.array([[1, 0, 0], [0, 0.5, 0.5]])


def colors(figure, *cells):
    """The colour at each (panel, query, key)."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())[::-1]
    points = (figure.axes[panel].transData.transform((key, query)) for panel, query, key in cells)
    return [tuple(pixels[int(y), int(x), :3].tolist()) for x, y in points]


def labels(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


@pytest.fixture(scope="module")
def trace():
    layer, x = jattn.MultiHeadAttention(3, d_k=4), np.random.default_rng(0).normal(size=(2, 5, 6))
    mask = masks.causal() & masks.lengths([5, 2])
    run = jax.jit(lambda key: layer.init_with_output(key, x, mask=mask, method="trace")[0])
    return jax.device_get(run(jax.random.key(0)))


@pytest.fixture
def system_fonts(monkeypatch):
    """A machine with matplotlib's own fonts and those that the test adds to this list."""
    manager, installed = font_manager.fontManager, []
    own = [font for font in manager.ttflist if font.fname.startswith(matplotlib.get_data_path())]
    monkeypatch.setattr(manager, "ttflist", own)
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: installed)
    return installed


@pytest.mark.parametrize("log", [False, True])
def test_masked_zero_and_nan_cells_all_differ(log):
    weights = np.array([[1, 0, 0], [np.nan, 0.5, 0.5]])
    figure = plot.heads(weights, mask=np.array([True, True, False]), log=log)
    cells = (0, 0, 0), (0, 0, 1), (0, 0, 2), (0, 1, 0)
    assert colors(figure, *cells) == [HIGHEST, LOWEST, GREY, MAGENTA]


def test_heads_draws_the_chosen_example_of_a_trace_with_its_mask(trace):
    figure = plot.heads(trace, example=1)
    for head in range(3):
        drawn = figure.axes[head].images[0].get_array()
        np.testing.assert_array_equal(drawn.filled(0), trace.weights[1, head])
        np.testing.assert_array_equal(~drawn.mask, np.tri(5, dtype=bool) & (np.arange(5) < 2))
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_steps_never_writes_a_small_weight_as_zero(trace):
    small = trace.replace(weights=np.full(trace.weights.shape, 0.0004, "f4"))
    assert plot.steps(small).axes[3].texts[0].get_text() == "4e-4"


def test_steps_shows_each_step_of_one_head(trace):
    figure = plot.steps(trace, head=2, example=1)
    steps = trace.raw_scores, trace.scaled_scores, trace.masked_scores, trace.weights
    for panel, step, hidden in zip(figure.axes, steps, (0, 0, -np.inf, 0), strict=False):
        np.testing.assert_array_equal(panel.images[0].get_array().filled(hidden), step[1, 2])
    assert [text.get_text() for text in figure.axes[3].texts][:2] == ["1.00", "0.00"]
    assert figure.axes[2].texts[1].get_text() == "-inf"


def test_one_weight_in_a_long_sequence_stays_visible():
    weights = np.zeros((1001, 1500))
    weights[702, 303] = 1
    figure = plot.heads(weights, keys=range(1500))
    assert colors(figure, (0, 702, 303), (0, 303, 702)) == [HIGHEST, LOWEST]
    axis = figure.axes[0].xaxis
    assert labels(axis) == [str(tick) for tick in axis.get_ticklocs()]
    assert len(labels(axis)) <= 40


def test_mask_tells_skipped_tiles_from_masked_cells():
    mask = masks.causal() & masks.lengths([12, 4])
    figure = plot.mask(mask, 8, 12, q_offset=1, tile=4, batch=2, example=1)
    assert colors(figure, (0, 0, 1), (0, 0, 2), (0, 6, 5)) == [BLUE, GREY, WHITE]
    assert figure.axes[0].get_title().startswith("4 of 6 tiles")


def test_labels_stay_text():
    keys = ["$\\nonsense$", "<b>", "\x1b[31m\n"]
    figure = plot.heads(WEIGHTS, queries=[" ", "x" * 99], keys=keys, title="$a_$")
    assert labels(figure.axes[0].xaxis) == ["$\\nonsense$", "<b>", "\\x1b[31m\\n"]
    assert labels(figure.axes[0].yaxis) == ["␣", "x" * 23 + "…"]
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    assert all(text in svg.getvalue() for text in (">&lt;b&gt;<", ">$\\nonsense$<", ">$a_$<"))


def test_a_missing_font_is_named_once(system_fonts):
    with pytest.warns(UserWarning, match="Noto Sans CJK") as caught:
        figure = plot.heads(WEIGHTS, queries="猫é")
        figure.savefig(io.BytesIO())
    assert [warning.filename for warning in caught] == [__file__]
    assert labels(figure.axes[0].yaxis) == ["\\u732b", "é"]


def test_a_font_that_matplotlib_has_not_listed_yet_is_used(system_fonts, tmp_path):
    font, glyphs = FontBuilder(1000), [".notdef", "cat"]
    font.setupGlyphOrder(glyphs)
    font.setupCharacterMap({ord("猫"): "cat"})
    font.setupGlyf({name: TTGlyphPen(None).glyph() for name in glyphs})
    font.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    font.setupHorizontalHeader(ascent=800, descent=-200)
    font.setupNameTable({"familyName": "Only Cats", "styleName": "Regular"})
    font.setupOS2()
    font.setupPost()
    font.save(tmp_path / "cats.ttf")
    (tmp_path / "broken.ttf").write_text("not a font")
    system_fonts += map(str, tmp_path.iterdir())

    figure = plot.heads(WEIGHTS, queries="猫é")
    figure.savefig(io.BytesIO())  # a missing glyph would warn
    assert labels(figure.axes[0].yaxis) == ["猫", "é"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: plot.heads(WEIGHTS, keys="ab"), ValueError, "2 labels for 3 keys"),
        (lambda t: plot.heads(WEIGHTS, mask=WEIGHTS), TypeError, "boolean"),
        (lambda t: plot.heads(WEIGHTS, mask=masks.causal()), TypeError, "plot a Trace"),
        (lambda t: plot.heads(WEIGHTS, mask=WEIGHTS.T > 0), ValueError, r"\(3, 2\)"),
        (lambda t: plot.heads(t.weights, mask=t.mask[0]), ValueError, "batch or heads"),
        (lambda t: plot.heads(WEIGHTS[:0]), ValueError, "empty"),
        (lambda t: plot.heads(np.ones((500, 2, 2))), ValueError, "limit"),
        (lambda t: plot.heads(t, example=2), ValueError, "example.*0 to 1"),
        (lambda t: plot.steps(t, head=3), ValueError, "head.*0 to 2"),
        (lambda t: plot.steps(t.weights), TypeError, "Trace"),
        (lambda t: plot.mask(masks.causal(), 2, 3), ValueError, "q_offset"),
        (lambda t: plot.mask(masks.lengths([1, 2]), 3, 3), ValueError, "batch="),
        (lambda t: plot.mask(masks.causal(), 3, 3, tile=0), ValueError, "tile"),
        (lambda t: plot.mask(masks.causal(), 10**5, 10**5), ValueError, "limit"),
    ],
)
def test_mistakes_are_named(trace, call, error, message):
    with pytest.raises(error, match=message):
        call(trace)
