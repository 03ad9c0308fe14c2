"""The page as the output of a cell, in a real JupyterLab that listens on loopback."""

import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import numpy as np
import pytest
from playwright.sync_api import expect

import jattn
from jattn import plot
from tests.browser.inputs import WEIGHTS, WORDS
from tests.browser.reading import PATIENCE, assert_lists, in_view, token

CELL = f"""import numpy as np; from jattn import plot
plot.explore(np.load("weights.npy"), queries=[f" w{{index}}" for index in range({len(WORDS)})])"""
OPTIONS = [
    "--no-browser",
    "--allow-root",
    "--ip=127.0.0.1",
    "--port=0",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
    "--LabApp.expose_app_in_browser=True",
]


def eventually(find):
    deadline = time.monotonic() + PATIENCE
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notebooks")


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    """Its address and token. It shares no settings or signatures with the user's own Jupyter."""
    home, secret = tmp_path_factory.mktemp("jupyter"), secrets.token_hex()
    folders = "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"
    settings = dict.fromkeys(folders, str(home))
    settings |= {"JUPYTER_TOKEN": secret, "PYTHONPATH": str(Path(jattn.__file__).parents[1])}
    command = [sys.executable, "-m", "jupyterlab", *OPTIONS]

    def started():
        assert process.poll() is None, "JupyterLab has ended"
        return "".join(file.read_text() for file in home.glob("jpserver-*.json"))

    with subprocess.Popen(command, cwd=folder, env=os.environ | settings) as process:
        try:
            yield f"http://127.0.0.1:{json.loads(eventually(started))['port']}/", secret
        finally:
            process.terminate()


@pytest.fixture
def open_notebook(browser, server):
    address, secret = server
    context = browser.new_context(viewport={"width": 1400, "height": 1100}, color_scheme="null")
    context.set_default_timeout(1000 * PATIENCE)
    elsewhere = []
    context.on("request", lambda sent: sent.url.startswith(address) or elsewhere.append(sent.url))

    def open_tab(name):
        tab = context.new_page()
        tab.goto(f"{address}lab/tree/{name}?token={secret}&reset")
        tab.locator("#jupyterlab-splash").wait_for(state="detached")
        return tab

    yield open_tab
    context.close()
    assert not elsewhere


def write_notebook(path, outputs=()):
    """The cells after the first give the notebook something to scroll."""
    cells = [nbformat.v4.new_code_cell(CELL, outputs=list(outputs))]
    cells += [nbformat.v4.new_code_cell("\n" * 20) for _ in range(3)]
    kernel = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)


def page_in(tab):
    page = tab.locator("iframe.jattn-page").element_handle().content_frame()
    page.locator("#readout tbody").wait_for()
    return page


def turn_wheel(tab, page, pixels):
    """Over the map. Returns whether the map "zoomed" or the notebook "scrolled"."""
    scrolled = tab.locator(".jp-Notebook .jp-WindowedPanel-outer")
    page.locator("#map").hover()
    view, top = in_view(page), scrolled.evaluate("box => box.scrollTop")
    tab.mouse.wheel(0, pixels)
    return eventually(
        lambda: (
            (in_view(page) != view and "zoomed")
            or (scrolled.evaluate("box => box.scrollTop") != top and "scrolled")
        )
    )


def test_run_use_save_and_reopen(open_notebook, folder):
    np.save(folder / "weights.npy", WEIGHTS[0])
    write_notebook(folder / "mine.ipynb")
    tab = open_notebook("mine.ipynb")
    tab.get_by_text("| Idle").wait_for()
    tab.locator(".jp-Notebook .cm-content").first.click()
    tab.keyboard.press("Control+Enter")
    page = page_in(tab)
    expect(tab.get_by_text("trust the notebook")).to_be_hidden()
    assert turn_wheel(tab, page, 40) == "scrolled"

    page.get_by_label("head 2").click()
    token(page, 20).click()
    assert_lists(page, WEIGHTS[0, 2, 20])
    assert turn_wheel(tab, page, -120) == "zoomed", "after a click anywhere in the page"
    page.locator("#map").click()
    assert turn_wheel(tab, page, -120) == "zoomed"
    page.get_by_text("Fit").click()
    page.locator("#map").click()
    assert turn_wheel(tab, page, 40) == "scrolled", "once there is nothing to zoom out of"
    tab.locator(".jp-Notebook .cm-content").nth(1).click()
    assert turn_wheel(tab, page, -20) == "scrolled", "after a click outside the page"

    tab.keyboard.press("Control+s")
    eventually(lambda: "jattn-page" in (folder / "mine.ipynb").read_text())
    tab.close()
    page = page_in(open_notebook("mine.ipynb"))
    token(page, 9).click()
    assert_lists(page, WEIGHTS[0, 0, 9])


def test_someone_elses_notebook_says_to_trust_it(open_notebook, folder):
    shown = plot.explore(WEIGHTS[1], queries=WORDS)
    data = {"text/html": shown._repr_html_(), "text/plain": repr(shown)}
    write_notebook(folder / "theirs.ipynb", [nbformat.v4.new_output("display_data", data)])
    tab = open_notebook("theirs.ipynb")
    output = tab.locator(".jp-RenderedHTML")
    output.locator("div").wait_for(state="attached")
    assert "trust the notebook" in output.inner_text() and len(output.inner_text()) < 200

    tab.evaluate("void jupyterapp.commands.execute('notebook:trust')")
    tab.get_by_role("dialog").get_by_text("Trust", exact=True).click()
    assert_lists(page_in(tab), WEIGHTS[1, 0, 39])
    expect(tab.get_by_text("trust the notebook")).to_be_hidden()
