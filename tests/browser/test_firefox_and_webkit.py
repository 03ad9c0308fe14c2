"""The page in Firefox, and in WebKitGTK, which has Safari's engine.

Playwright drives only its own builds of them, so these tests use Selenium.
"""

import contextlib
import os
import shutil
import subprocess

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

from jattn import plot
from tests.browser.inputs import WEIGHTS, WORDS, looking_back
from tests.browser.reading import PATIENCE, assert_lists, color, in_view, place, table


def program(*names):
    """The first of these on PATH."""
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        give_up = pytest.fail if os.environ.get("JATTN_REQUIRE_BROWSERS") else pytest.skip
        give_up(f"`{names[0]}` is not on PATH")
    return path


def firefox(environment):
    options = webdriver.FirefoxOptions()
    options.binary_location = program("firefox-esr", "firefox")
    options.add_argument("--headless")
    options.set_preference("network.dns.disabled", True)  # keeps it off the network
    service = webdriver.FirefoxService(program("geckodriver"), env=environment)
    return webdriver.Firefox(options, service)


@contextlib.contextmanager
def webkit(environment):
    """It has no headless mode, so it gets a virtual screen."""
    path = program("WebKitWebDriver")
    xvfb = [program("Xvfb"), "-displayfd", "1", "-nolisten", "tcp", "-screen", "0", "1400x900x24"]
    with subprocess.Popen(xvfb, stdout=subprocess.PIPE, text=True) as screen:
        try:
            display = f":{int(screen.stdout.readline())}"
            settings = {"DISPLAY": display, "WEBKIT_DISABLE_COMPOSITING_MODE": "1"}
            service = webdriver.WebKitGTKService(path, env=environment | settings)
            with webdriver.WebKitGTK(webdriver.WebKitGTKOptions(), service=service) as started:
                yield started
        finally:
            screen.terminate()


@pytest.fixture(scope="module", params=[firefox, webkit])
def driver(request, tmp_path_factory):
    with request.param(os.environ | {"HOME": str(tmp_path_factory.mktemp("home"))}) as started:
        started.set_window_size(1300, 850)
        yield started


class Tab:
    """As much of a Playwright page as `reading` needs, and a mouse and keyboard."""

    def __init__(self, driver):
        self.driver = driver

    def evaluate(self, function, argument=None):
        return self.driver.execute_script(f"return ({function})(arguments[0])", argument)

    def wait_for_function(self, function):
        WebDriverWait(self.driver, PATIENCE, 0.05).until(lambda _: self.evaluate(function))

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def point(self, down, across):
        """A chain of actions that starts at these fractions of the map."""
        chain = ActionChains(self.driver, duration=0)
        chain.w3c_actions.pointer_action.move_to_location(*map(round, place(self, down, across)))
        return chain


@pytest.fixture
def show(driver, tmp_path):
    def open_page(page):
        page.save(tmp_path / "page.html")
        driver.get((tmp_path / "page.html").as_uri())
        tab = Tab(driver)
        table(tab)
        tab.evaluate("() => addEventListener('error', event => window.failure = event.message)")
        return tab

    yield open_page
    assert driver.execute_script("return window.failure") is None


def test_heads_text_and_tooltip(show):
    tab = show(plot.explore(list(WEIGHTS), queries=WORDS))
    assert_lists(tab, WEIGHTS[0, 0, 39])
    assert color(tab, 0.1, 0.9) == (210, 208, 208) != color(tab, 0.01, 0.01)
    tab.find("[title='layer 1, head 1']").click()
    tab.find("#queries span:nth-child(18)").click()
    assert_lists(tab, WEIGHTS[1, 1, 17])
    tab.point(30.5 / 40, 4.5 / 40).send_keys("]").perform()
    assert_lists(tab, WEIGHTS[1, 2, 30])
    assert float(tab.find("#tooltip").text.split()[-1]) == float(f"{WEIGHTS[1, 2, 30, 4]:.2e}")


def test_zooming_dragging_and_going_to_a_position(show):
    tab = show(plot.explore(looking_back(6000, 700, block=100)))
    tab.point(0.5, 0.5).double_click().perform()
    np.testing.assert_allclose(in_view(tab), [2000, 4000] * 2, atol=20)
    tab.point(0.5, 0.25).click_and_hold().move_by_offset(40, 0).release().perform()
    assert in_view(tab)[2] < 1900
    tab.find("#map").send_keys("+" * 7)
    tab.find("#go-query").send_keys(Keys.END, Keys.BACKSPACE * 4, "4321", Keys.ENTER)
    assert table(tab) == [("#3621", 3621, 1)]
    top, bottom, *_ = in_view(tab)
    assert top <= 4321 <= bottom < top + 20


def test_a_traces_stages_and_key_names(show, trace):
    tab = show(plot.explore(trace, queries=[" quick", " brown", " foxes", " jump", " over"]))
    tab.find(".stage").click()
    raw = np.sort(trace.raw_scores[0, 4])[::-1]
    assert [row[2] for row in table(tab)] == [float(f"{score:.2e}") for score in raw]
    assert tab.find(".context").size["width"] >= tab.find(".context button").size["width"] > 30
    tab.find("#expand").click()
    assert not tab.find("#map").is_displayed()
    ActionChains(tab.driver).send_keys(Keys.ESCAPE).perform()
    assert tab.find("#map").is_displayed()


def test_after_back_the_menu_names_the_order_that_is_applied(show):
    tab = show(plot.explore(list(WEIGHTS)))
    Select(tab.find("#sort")).select_by_visible_text("entropy, highest first")
    tab.driver.get("about:blank")
    tab.driver.back()
    table(tab)
    by_layer = bool(tab.driver.find_elements(By.CSS_SELECTOR, "#gallery h2"))
    assert (Select(tab.find("#sort")).first_selected_option.text == "layer") == by_layer


def test_as_a_notebooks_output_it_takes_the_wheel_after_a_click(driver, tmp_path):
    output = plot.explore(WEIGHTS[0], queries=WORDS)._repr_html_()
    (tmp_path / "notebook.html").write_text(f'<meta charset="utf-8">{output}', encoding="utf-8")
    driver.get((tmp_path / "notebook.html").as_uri())
    tab = Tab(driver)
    assert not tab.find("iframe + p").is_displayed()
    driver.switch_to.frame(tab.find("iframe"))
    table(tab)
    tab.find("#queries span:nth-child(18)").click()
    assert_lists(tab, WEIGHTS[0, 0, 17])
    ActionChains(driver).scroll_from_origin(
        ScrollOrigin.from_element(tab.find("#map")), 0, -120
    ).perform()
    WebDriverWait(driver, PATIENCE, 0.05).until(lambda _: in_view(tab) != [0, 39, 0, 39])
