"""The HTML report, in a real browser."""

import dataclasses
import shutil

import pytest
from playwright.sync_api import sync_playwright

import graphq
from graphq.ir import Origin
from graphq.notes import outline
from tests.store.samples import CASES, NOTES, model_of

HOSTILE = '"></svg></title><script>window.ran = 1</script><img src=x onerror="window.ran = 1">&amp;'
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")


@pytest.fixture(scope="module")
def report():
    def rename(old, node):
        return node.at(Origin(HOSTILE, (HOSTILE + "2",))) if node.layer == "stem" else node

    graph = CASES["cnn"].rebuild(rename)
    stem = dataclasses.replace(NOTES.layers[0], name=HOSTILE, reason=HOSTILE)
    notes = dataclasses.replace(
        NOTES,
        layers=(stem, *NOTES.layers[1:]),
        messages=(HOSTILE,),
        rules={HOSTILE: 1},
        before=outline(graph),
    )
    return graphq.report(model_of(graph, notes))


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture(scope="module")
def opened(browser, report, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "r.html"
    report.save(path)
    page, requests = browser.new_page(offline=True), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    return page, requests


def test_a_layer_named_like_a_script_stays_text(opened):
    page, _ = opened
    assert page.evaluate("window.ran") is None
    assert page.locator("script, img").count() == 0
    assert page.locator("#layer-1 b").inner_text() == HOSTILE
    assert page.locator("#errors .chart a").first.get_attribute("title") == f"1. {HOSTILE}"


def test_the_page_needs_no_other_file(opened):
    page, requests = opened
    assert requests == [page.url.partition("#")[0]]


def test_the_charts_draw_the_reports_figures(opened):
    page, _ = opened
    bars = [bar.bounding_box()["height"] for bar in page.locator("#errors i.alone").all()]
    assert bars[1] < bars[2] < bars[0] < bars[3]
    assert page.locator("#times .chart i").count() == 4
    assert page.locator("#layers svg path").count() == 2
    assert page.locator("#graphs figcaption").all_inner_texts() == ["Before", "After"]
    assert all(svg.bounding_box()["height"] > 100 for svg in page.locator("#graphs svg").all())


def test_the_noisiest_layer_is_listed_first_and_links_to_its_row(opened):
    page, _ = opened
    page.locator("#errors aside a").first.click()
    assert page.locator("tr:target b").inner_text() == "block.depthwise"


def test_a_long_name_does_not_widen_the_page(opened):
    page, _ = opened
    assert page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")


def test_in_a_notebook_the_page_shows_and_keeps_its_styles_to_itself(browser, report):
    page = browser.new_page(offline=True)
    page.set_content(f"<h1>Notebook</h1>{report._repr_html_()}")
    assert page.frame_locator("iframe").locator("#layer-1 b").inner_text() == HOSTILE
    assert page.evaluate("getComputedStyle(document.querySelector('h1')).fontSize") == "32px"
