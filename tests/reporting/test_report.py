import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from fedpipeline.reporting.report import write_report


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def opened(browser, path, width):
    page, faults = browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url.startswith(("data:", path.as_uri())) or faults.append(request.url))
    page.goto(path.as_uri())
    assert faults == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0 && image.width > 20)")
    return page


@pytest.mark.parametrize("width", [1200, 360])
def test_the_report_opens_offline_with_each_sites_gain(browser, run, width):
    page = opened(browser, run.path / "report.html", width)
    north = run.metrics["sites"]["north"]
    alone, federated = (
        sum(north[arm]["refiner"][f"dice_{name}"] for name in ("csf", "gm", "wm")) / 3 for arm in ("alone", "federated")
    )
    cards = page.locator(".card").all_inner_texts()
    assert all(
        text in cards[0] for text in ("north", f"{abs(federated - alone):.3f}", f"{alone:.3f}", "adapted", "pooled")
    )
    assert ("Yes" in cards[0]) == (federated - alone > 0.01)
    assert cards[1].startswith("<b>[red]x")
    text = page.inner_text("body")
    assert all(
        part in text for part in ("Best case", "Worst case", "ThreshNet, step 3", "4 of 4 rounds; sent", "seed: 0")
    )
    assert page.locator("img").count() == 2 + 2 * 6 + 4


def test_a_report_without_scans_or_comparison_says_so_and_names_absences(browser, stroke_run, tmp_path):
    first, *others = stroke_run.metrics["rounds"]
    first = first | {"sites": {"north": first["sites"]["north"]}, "absent": {"south": "it missed the deadline"}}
    write_report(tmp_path / "report.html", stroke_run.metrics | {"rounds": [first, *others]}, "")
    text = opened(browser, tmp_path / "report.html", 800).inner_text("body")
    assert all(part in text for part in ("--compare", "south: 3 of 4 rounds", "round 0: it missed the deadline"))
    assert "Masks" not in text
    assert "Worst case" in opened(browser, stroke_run.path / "report.html", 800).inner_text("body")
