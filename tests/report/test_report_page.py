"""The HTML report, in a real browser."""

import contextlib
import os
import shutil

import pytest
from made_up_runs import HOSTILE, a_run, hostile_report, report_of, saved

from kernelproof.report.reporting import build_report, render
from kernelproof.results.outcome import OnBase, Outcome, Picture, Result

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs Chromium (Debian: apt-get install chromium)")
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    with playwright.sync_playwright() as driver:
        flags = ["--no-first-run", *(f"--disable-{each}" for each in quiet)]
        with contextlib.closing(
            driver.chromium.launch(executable_path=chromium, args=flags, env=dict(os.environ))
        ) as one:
            yield one


@pytest.fixture
def show(browser, tmp_path):
    """Open a report's page, which must raise no error and ask for no other file."""
    trouble = []
    with contextlib.closing(browser.new_page()) as page:
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("request", lambda request: request.url.endswith("page.html") or trouble.append(request.url))

        def show(report):
            (tmp_path / "page.html").write_text(render(report, "html"), encoding="utf-8")
            page.goto((tmp_path / "page.html").as_uri())
            return page

        yield show
    assert not trouble


def test_the_page_searches_groups_draws_and_remembers(show, tmp_path):
    for days, outcome in ((3, "passed"), (2, "failed"), (1, "passed")):
        saved(a_run({"edge1": outcome, "case7": "failed"}, days_ago=days), tmp_path / "history" / str(days))
    picture = Picture(["..", "x#"], "2 rows", "2 columns")
    tests = [Result("unit", f"edge{n}", Outcome.FAILED, str(n), "why", symptom="tail", picture=picture) for n in (1, 2)]
    tests += [Result("unit", f"off{n}", Outcome.FAILED, f"off by {n}") for n in range(3)]
    tests += [Result("unit", f"case{n}", Outcome.PASSED) for n in range(70_000)]
    page = show(report_of(a_run(tests), history=tmp_path / "history"))
    assert page.inner_text("h1") == "Tests failed"
    assert page.locator(".group > summary .name b").all_inner_texts() == ["off by N", "tail"]
    assert (page.inner_text("#found"), page.locator("*").count() < 2000) == ("70,005 tests", True)
    page.click("#tests .more")
    assert page.locator("#tests .test").count() == 150
    page.fill("#search", "CASE6999")
    assert page.inner_text("#found") == "11 tests"
    page.click("[data-show='list:fixed']")
    assert page.locator("#tests code").all_inner_texts() == ["case7"]
    page.select_option("#show", "")
    page.fill("#search", "edge1")
    marks = page.eval_on_selector_all("#tests .history i", "marks => marks.map(mark => mark.className)")
    assert marks == ["good", "bad", "good", "bad"]
    page.click("#tests summary")
    drawn = page.locator("#tests figure canvas").evaluate("c => [...c.getContext('2d').getImageData(0, 0, 2, 2).data]")
    assert drawn[3::4] == [0, 0, 255, 255]
    assert "passed in 2 of 3 earlier runs" in page.inner_text("#tests .body")
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light
    page.click("#theme")
    assert page.evaluate(background) == light


def test_the_page_lists_failures_by_what_the_base_has_shown(show):
    names, verdicts = ("mine", "old", "racy"), (OnBase.NEW, OnBase.NOT_NEW, OnBase.INTERMITTENT_ON_BOTH)
    tests = [Result("unit", name, Outcome.FAILED, on_base=kind) for name, kind in zip(names, verdicts, strict=True)]
    page = show(build_report(a_run(tests)))
    for key, name, verdict in zip(("new", "not-new", "intermittent"), names, verdicts, strict=True):
        page.locator(f'[data-show="list:{key}"]').click()
        assert page.locator("#tests code").all_inner_texts() == [name]
        assert page.locator("#tests .tag").all_text_contents() == [verdict]


def test_the_page_keeps_names_as_text(show, tmp_path):
    page = show(hostile_report(tmp_path / "old"))
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    page.locator("#tests pre").first.wait_for()
    assert page.locator("#tests code").all_inner_texts()[:5] == HOSTILE[:5]
    assert (page.evaluate("window.hit"), page.locator("img, a").count()) == (None, 0)
