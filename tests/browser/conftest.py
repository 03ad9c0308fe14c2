import jax
import numpy as np
import pytest
from playwright.sync_api import expect

import jattn
from benchmarks.page import chromium, wait_until_drawn
from jattn import masks, plot

pytest.register_assert_rewrite("tests.browser.reading")

from tests.browser.inputs import WEIGHTS, WORDS  # noqa: E402
from tests.browser.reading import PATIENCE  # noqa: E402

expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture(scope="session")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page, or a string of HTML. A test fails on any request, dialog or script error."""
    file, events, tabs = tmp_path / "page.html", [], []

    def open_page(page, width=1300, height=800, **options):
        # Playwright's default colour scheme would override the one that a frame inherits.
        viewport = {"width": width, "height": height}
        tabs.append(tab := browser.new_page(viewport=viewport, color_scheme="null", **options))
        tab.set_default_timeout(1000 * PATIENCE)
        for kind in "pageerror", "console", "dialog", "websocket":
            tab.on(kind, lambda event, kind=kind: events.append((kind, str(event))))
        tab.on("request", lambda sent: sent.url == file.as_uri() or events.append(sent.url))
        if isinstance(page, str):
            file.write_text(page, encoding="utf-8")
        else:
            page.save(file)
        tab.goto(file.as_uri())
        for frame in tab.frames[1:] or tab.frames:
            if frame.parent_frame:  # a browser draws no frame that is out of sight
                frame.frame_element().scroll_into_view_if_needed()
            wait_until_drawn(frame)
        return tab

    yield open_page
    for tab in tabs:
        tab.close()
    assert not events


@pytest.fixture
def tab(show):
    return show(plot.explore(list(WEIGHTS), queries=WORDS))


@pytest.fixture(scope="session")
def trace():
    rng = np.random.default_rng(0)
    x, matrices = rng.normal(size=(5, 8)).astype("f4"), rng.normal(size=(4, 8, 8)).astype("f4") / 3
    bias = rng.normal(size=(5, 5)).astype("f4")
    bias[3, 1] = -200  # its weight underflows, but it is not masked
    run = jax.jit(lambda: jattn.trace(x, *matrices, 2, mask=masks.causal(), bias=bias))
    return jax.device_get(run())
