"""The report, in a real browser."""

import shlex
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from samples import pattern, same_weights, write_classes, write_image, write_labels

import selftaught

NASTY = ["<b>x</b>", "=1+1", '"><img src=x onerror=alert(1)>' + "w" * 80]
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    labels = {}
    for split, first in (("train", 0), ("test", 300)):
        write_classes(root / split, 30, first=first)
        rows = [(path.relative_to(root), NASTY[int(path.stem) % 3]) for path in root.glob(f"{split}/*/*")]
        odd = write_image(root / split / "<i>odd", pattern("spots", first + 99))
        labels[split] = write_labels(root / f"{split}.csv", [*rows, (odd.relative_to(root), NASTY[0])])
    (root / "train" / "<u>bad.png").touch()
    out = root / "it's <em>a run; $HOME"
    return selftaught.fit(root / "train", out=out, backbone="tiny", steps=10, set={"lr": 0.03}, **labels)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


def opened(browser, path, width=1200):
    page, requests = browser.new_page(viewport={"width": width, "height": 900}), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(Path(path).as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    return page


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page(width, fitted, browser):
    page = opened(browser, f"{fitted.out}/report.html", width)
    assert page.locator("h1").inner_text() == fitted.verdict
    assert page.locator("section").evaluate_all("all => all.map(s => s.id)") == [
        *("views", "points", "history", "neighbours", "labels", "confusion", "mistakes", "skipped", "command")
    ]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("img").evaluate_all("all => all.every(image => image.naturalWidth > 0)")
    assert page.locator("u, em, script, img[onerror]").count() == 0
    assert set(page.locator(".confusion tbody th").all_text_contents()) == set(NASTY)
    assert "<u>bad.png" in page.locator("#skipped").inner_text()
    assert fitted.chosen in page.locator(".chosen").inner_text()


def test_pointing_at_the_map_enlarges_an_image(fitted, browser):
    point = opened(browser, f"{fitted.out}/report.html").locator(".map > span").last
    small = point.locator("img").bounding_box()["width"]
    point.hover()
    assert point.locator("img").bounding_box()["width"] > 3 * small and point.locator("small").is_visible()


def test_the_command_on_the_page_repeats_the_run(fitted, browser, tmp_path, command):
    _, *words = shlex.split(opened(browser, f"{fitted.out}/report.html").locator("pre").inner_text())
    words[words.index(fitted.out)] = tmp_path
    command(*words)
    assert same_weights(selftaught.load(tmp_path / "pretrained"), selftaught.load(f"{fitted.out}/pretrained"))


@pytest.mark.parametrize("width", [1280, 360])
def test_runs_side_by_side(width, fitted, run, classifier, browser, tmp_path, command):
    done = command("report", fitted.out, run, classifier, "--out", tmp_path / "all.html")
    page = opened(browser, done["out"], width)
    assert page.locator(".verdict").all_inner_texts() == done["verdicts"]
    assert page.locator("#history svg").first.locator("polyline").count() == 3
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_refusals(run, classifier, tmp_path, refusal):
    (tmp_path / "mine.html").write_text("<p>mine")
    assert "exists" in refusal("report", run, "--out", tmp_path / "mine.html")
    assert "own report" in refusal("report", run, "--out", classifier / "report.html")
    assert "not a finished training run" in refusal("report", tmp_path)
