import pytest

from benchmarks.page import chromium, wait_until_drawn


@pytest.fixture(scope="session")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page, or a string of HTML. A test fails on any request, dialog or script error."""
    # Playwright's default colour scheme would override the one that a frame inherits.
    tab = browser.new_page(viewport={"width": 1300, "height": 800}, color_scheme="null")
    file, events = tmp_path / "page.html", []
    for kind in "pageerror", "console", "dialog", "websocket":
        tab.on(kind, lambda event, kind=kind: events.append((kind, str(event))))
    tab.on("request", lambda request: request.url == file.as_uri() or events.append(request.url))

    def open_page(page):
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
    tab.close()
    assert not events
