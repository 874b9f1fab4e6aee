"""The labelling page in a real browser, on a real process. A small untrained ViT stands in for DINOv2."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from samples import read_rows, write_classes

import selftaught
from selftaught.active.notes import Notes
from selftaught.active.pictures import Pictures
from selftaught.active.pool import Pool
from selftaught.active.record import SeveralLabels
from selftaught.active.session import Session
from selftaught.data.files import find_images
from selftaught.data.labels.hints import Hints
from selftaught.data.pixels import Pixels
from selftaught.labeller.server import listen, serving

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
FOLDERS = ("across", "down & <u>out", "spots")
NAMES = ["<b>x</b>", "=1+1", "spots"]
WITH_STAND_IN = """
import conftest, pytest, selftaught.cli
conftest.stand_in.__wrapped__(pytest.MonkeyPatch())
selftaught.cli.main()
"""
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@contextmanager
def running(*words):
    """Start the command, and yield its process and its address. The block's end kills it."""
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    command = [sys.executable, "-c", WITH_STAND_IN, "label", *map(str, words), "--size=56", "--no-browser"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"PYTHONPATH": paths}
    ) as process:
        try:
            said = process.stderr.readline()
            found = re.search(r"http://\S+", said)
            assert found, said + process.stderr.read()
            yield process, found[0]
        finally:
            process.kill()


def make_classes(page, names):
    for count, name in enumerate(names, 1):
        page.keyboard.press("n")
        page.keyboard.type(f"{name}\n")
        expect(page.locator("#classes li")).to_have_count(count)


def expect_saved(page, count):
    expect(page.locator("#saved")).to_have_text(re.compile(f"^{count} images? labelled, all saved"))


def kinds_on(page):
    expect(page.locator("#grid")).to_have_attribute("aria-busy", "false")
    expect(page.locator("figure")).to_have_count(20)
    titles = page.locator("figure").evaluate_all("all => all.map(figure => figure.title)")
    return [FOLDERS.index(title.partition("/")[0]) for title in titles]


def confirm_by_windowfuls(page, sheet, count):
    """Enter confirms only the guesses that have been in sight, so it takes several presses."""
    page.evaluate("document.querySelector('main').scrollTo(0, 0)")
    presses = 0
    while len(read_rows(sheet)) < count and presses < 9:
        page.keyboard.press("Enter")
        expect(page.locator("#saved")).to_contain_text("all saved")
        presses += 1
    expect_saved(page, count)
    assert presses > 1


def test_from_a_bare_folder_to_predictions(browser, tmp_path, stand_in):
    images = write_classes(tmp_path / "images", 66, names=FOLDERS)
    sheet = tmp_path / "labels.csv"
    page, requests, errors = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))

    with running(images, "--out", sheet, "--port", 0) as (_, address):
        page.goto(address)
        kinds = kinds_on(page)
        make_classes(page, [*NAMES[:2], "dots"])
        for kind in kinds[:12]:
            page.keyboard.press(str(kind + 1))
        for kind in set(kinds[12:]):  # by mouse, a class at a time
            for place in (place for place in range(12, 20) if kinds[place] == kind):
                page.locator("figure .tick").nth(place).click()
            page.locator("#classes .give").nth(kind).click()
        expect_saved(page, 20)
        page.keyboard.press("Delete")
        expect_saved(page, 19)
        page.keyboard.press("u")
        expect_saved(page, 20)
        page.get_by_label("Rename dots").click()
        page.keyboard.type("spots\n")
        expect(page.locator("#classes .give").last).to_contain_text("spots")
        page.keyboard.press("z")
        expect(page.locator("#zoom img")).to_have_js_property("naturalWidth", 16)

        page.reload()
        expect_saved(page, 20)
        kinds = kinds_on(page)
        assert page.locator("b:not(#sheet, .interval b), u").count() == 0
    page.keyboard.press(str(kinds[0] + 1))
    expect(page.locator("#saved")).to_have_text("1 change not saved yet")
    assert len(read_rows(sheet)) == 20

    with running(images, "--out", sheet, "--port", re.search(r":(\d+)", address)[1]) as (process, again):
        assert again == address
        expect_saved(page, 21)
        guesses = page.locator("figure").evaluate_all("all => all.map(f => f.closest('.group').firstChild.title)")
        for place in (place for place in range(1, 20) if guesses[place] != f"{NAMES[kinds[place]]}?"):
            page.locator("figure img").nth(place).click()
            page.keyboard.press(str(kinds[place] + 1))
        confirm_by_windowfuls(page, sheet, 40)
        expect(page.locator("#accuracy")).to_contain_text("On 10 images")
        page.locator("#finish").click()
        expect(page.locator("#run h2")).not_to_have_text("Making the classifier")
        expect(page.locator("#run")).to_contain_text("The classifier is ready", timeout=1)
        assert "<h1" in page.request.get(f"{address}report").text()
        page.locator("#stop").click()
        assert process.wait(60) == 0

    assert not errors and all(url.startswith(address) for url in requests)
    rows = read_rows(sheet)
    assert [row["label"].lstrip("'") for row in rows] == [
        NAMES[FOLDERS.index(row["path"].split("/")[1])] for row in rows
    ]
    test = write_classes(tmp_path / "test", 30, first=300, names=FOLDERS)
    selftaught.predict(tmp_path / "labels-run", test, tmp_path / "found.csv")
    found = read_rows(tmp_path / "found.csv")
    right = [NAMES[FOLDERS.index(row["path"].split("/")[-2])] == row["label"].lstrip("'") for row in found]
    assert sum(right) >= 20


def test_several_labels_an_image_on_a_phone(browser, tmp_path):
    files = find_images(write_classes(tmp_path / "images", 30, names=FOLDERS))
    sheet = tmp_path / "labels.csv"
    session = Session(SeveralLabels(sheet, files, Notes(sheet), Hints()), files)
    session.pool = Pool(files, torch.eye(30), None, None)
    session.pictures = Pictures(files, Pixels(3))
    with listen(0) as listener, serving(session, listener, "secret") as address:
        page = browser.new_page(viewport={"width": 360, "height": 700})
        page.goto(address)
        kinds_on(page)
        make_classes(page, ["rust", "w" * 80])
        for key in ("1", "2", "ArrowRight", "x", "s"):
            page.keyboard.press(key)
        page.locator("#chips button").first.click()
        expect_saved(page, 3)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        page.close()
    marks = [(row["rust"], row["w" * 80], row["picked"]) for row in read_rows(sheet)]
    assert marks == [("1", "1", "at random"), ("0", "0", "at random"), ("", "", "skipped"), ("1", "0", "at random")]
