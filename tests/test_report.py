"""The report, in a real browser."""

import io
import json
import re
import shlex
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
from playwright.sync_api import sync_playwright
from pypdf import PdfReader
from samples import pattern, read_rows, same_weights, write_classes, write_image, write_labels

import selftaught
from selftaught.cli import app
from selftaught.data.files import find_images
from selftaught.data.store import open_store
from selftaught.reporting import sections
from selftaught.reporting.page import write_page
from selftaught.reporting.steps import steps_after
from selftaught.views.thumbnails import thumbnail

NASTY = ["<b>x</b>", "=1+1", '"><img src=x onerror=alert(1)>' + "w" * 80]
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
PICTURE = thumbnail(torch.zeros(3, 8, 8))


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """Every fifth test label is wrong, so that there are mistakes to show."""
    root = tmp_path_factory.mktemp("report")
    labels = {}
    for split, first, count in (("train", 0, 30), ("test", 300, 75)):
        write_classes(root / split, count, first=first)
        numbered = ((path.relative_to(root), int(path.stem)) for path in root.glob(f"{split}/*/*"))
        rows = [(path, NASTY[(n + (n >= 300 and n % 5 == 0)) % 3]) for path, n in numbered]
        odd = write_image(root / split / "<i>odd", pattern("spots", first + 99))
        labels[split] = write_labels(root / f"{split}.csv", [*rows, (odd.relative_to(root), NASTY[0])])
    (root / "train" / "<u>bad.png").touch()
    out = root / "it's <em>a run; $HOME"
    return selftaught.fit(root / "train", out=out, backbone="tiny", steps=10, set={"lr": 0.03}, **labels)


@pytest.fixture
def record(fitted):
    return json.loads(Path(fitted.out, "report.json").read_text()) | {"name": "run"}


@pytest.fixture(scope="module")
def tab():
    if not CHROMIUM:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM).new_page()


def opened(page, path, width=1200):
    """Open a report, which must fetch nothing, fit the width, and hold no markup from names."""
    requests = []

    def note(request):
        requests.append(request.url)

    page.on("request", note)
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(Path(path).as_uri())
    page.remove_listener("request", note)
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("u, em, script, img[onerror]").count() == 0
    assert page.locator("img").evaluate_all("all => all.every(image => image.naturalWidth > 0)")
    return page


def shown(tab, folder, *records, width=360):
    write_page(folder / "page.html", list(records))
    return opened(tab, folder / "page.html", width)


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_answers_the_readers_questions_in_order(width, fitted, tab):
    page = opened(tab, f"{fitted.out}/report.html", width)
    sections = page.locator("section").evaluate_all("all => all.map(s => s.id)")
    assert sections == ["quality", "failures", "unlabelled", "next", "training"]
    assert f"{fitted.score:.0%}" in page.locator("h1").inner_text()
    assert f"{fitted.score:.1%} ± {100 * fitted.accuracy_error:.1f}" in page.locator(".figure").inner_text()
    assert f"{fitted.score - 2 * fitted.accuracy_error:.0%} to " in page.locator("#likely").inner_text()
    assert set(page.locator(".confusion tbody th span").all_inner_texts()) == set(NASTY)
    assert "<u>bad.png" in page.locator("#failures").inner_text()
    assert fitted.chosen in page.locator(".rivals .chosen").inner_text()
    assert page.locator("#history svg").count() and not page.locator("#history svg").first.is_visible()
    page.locator("details").evaluate_all("all => all.forEach(details => details.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def agrees_with_its_headline(done):
    record = json.loads(Path(done.out, "report.json").read_text())
    recalls = [row["counts"][place] / row["images"] for place, row in enumerate(record["confusion"])]
    assert np.mean(recalls) == pytest.approx(done.score)
    with_them, without = record["rivals"]
    assert with_them["score"] - without["score"] == pytest.approx(done.gain)
    assert {"name": done.chosen, "score": done.score, "error": done.accuracy_error} in record["rivals"]
    before, after = record["curves"]["before"], record["curves"]["after"]
    assert len(after) > 2 and after[-1]["labels"] == done.labels and all(point["error"] > 0 for point in after)
    if without["name"].endswith("frozen"):  # it is the curve's own probe, on the same images
        assert before[-1]["mean"] == pytest.approx(without["score"], abs=without["error"])
    split = "test" if done.measured_on == "test" else "held-out"
    listed = [Path(row["path"]).name for row in read_rows(Path(done.out, "mistakes.csv")) if row["split"] == split]
    assert listed and sorted(Path(item["path"]).name for item in record["mistakes"]) == sorted(listed)
    assert {point["label"] for point in record["points"]} == set(done.classes)


def test_no_chart_disagrees_with_the_headline(fitted, stand_in, tmp_path):
    agrees_with_its_headline(fitted)
    root = Path(fitted.out).parent
    agrees_with_its_headline(selftaught.fit(root / "test", root / "test.csv", tmp_path, size=28, domain="upright"))


def test_every_mistake_is_named_and_enlarges_by_keyboard(fitted, record, tab):
    page = opened(tab, f"{fitted.out}/report.html", 360)
    assert len(record["mistakes"]) == round(76 * (1 - fitted.accuracy)) > 12
    page.locator("#mistakes-0 summary").press("Enter")
    assert page.locator("#mistakes-0 figcaption .path").all_inner_texts() == [m["path"] for m in record["mistakes"]]
    picture = page.locator("#mistakes-0 details img").first
    small = picture.bounding_box()["width"]
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    assert picture.bounding_box()["width"] > 2 * small
    page.keyboard.press("Escape")
    assert picture.bounding_box()["width"] == small


def test_mistakes_are_sharper_than_the_store_and_very_many_keep_their_names(tmp_path, monkeypatch, record, tab):
    monkeypatch.setattr(sections, "DETAILED", 1)
    monkeypatch.setattr(sections, "PICTURED", 2)
    store = open_store(find_images(write_classes(tmp_path / "images", 3, side=100)), 16)
    judged = {"label": "a", "predicted": "b", "confidence": 0.9}
    mistakes = [picture | judged for picture in sections.pictures_to_judge(store, np.arange(3))]
    page = shown(tab, tmp_path, record | {"mistakes": mistakes})
    assert page.locator("#mistakes-0 img").evaluate_all("all => all.map(image => image.naturalWidth)") == [200, 16]
    assert page.locator("#mistakes-0 td.path").text_content() == store.files.name(2)


def test_the_map_buries_no_image_and_works_by_keyboard(fitted, tab):
    page = opened(tab, f"{fitted.out}/report.html")
    places = page.locator(".map label").evaluate_all("all => all.map(cell => [cell.offsetLeft, cell.offsetTop])")
    assert len(set(map(tuple, places))) == len(places) == 31
    page.locator(".map input").first.press("ArrowRight")
    first, second = (page.locator(".map label").nth(number) for number in range(2))
    assert second.locator("small").is_visible() and not first.locator("small").is_visible()
    assert second.locator("img").bounding_box()["width"] > 2 * first.locator("img").bounding_box()["width"]
    page.keyboard.press("Tab")
    assert not page.evaluate("document.activeElement.closest('.map')")


@pytest.fixture
def crowded(record):
    """Twenty of 25 classes, whose long names differ only at the end, with another count in each cell."""
    counts = np.arange(1000, 1400).reshape(20, 20)
    names = [f"Chronic_inflammation_with_fibrosis_grade_{letter}" for letter in "ABCDEFGHIJKLMNOPQRST"]
    rows = [{"name": n, "images": sum(row) + 7, "counts": row} for n, row in zip(names, counts.tolist(), strict=True)]
    return record | {"confusion": rows, "scores": record["scores"] | {"classes": 25}}


@pytest.mark.parametrize("paper", ["A4", "Letter"])
def test_paper_has_every_cell_of_the_matrix_and_every_mistake(paper, crowded, tab, tmp_path):
    pages = PdfReader(io.BytesIO(shown(tab, tmp_path, crowded, width=1200).pdf(format=paper))).pages
    (sheet,) = (page for page in pages if "Taken for" in page.extract_text())
    assert set(re.findall(r"1[0-3]\d\d", sheet.extract_text())) >= set(map(str, range(1000, 1400)))
    printed = "".join("".join(page.extract_text().split()) for page in pages)
    assert all(item["path"] in printed for item in crowded["mistakes"])
    assert all(row["name"] in unicodedata.normalize("NFKC", printed) for row in crowded["confusion"])  # ligatures
    tab.emulate_media(media="print")  # a page that is too wide would be shrunk or cut
    tab.set_viewport_size({"width": {"A4": 688, "Letter": 710}[paper], "height": 900})
    is_cut = tab.locator(".scroll").evaluate("box => box.scrollWidth > box.clientWidth")
    tab.emulate_media(media="null")
    assert not is_cut


def test_a_phone_keeps_the_names_of_the_rows_while_the_matrix_scrolls(crowded, tab, tmp_path):
    page = shown(tab, tmp_path, crowded)
    name = page.locator(".confusion tbody th").first
    before = name.bounding_box()["x"]
    assert page.locator(".scroll").evaluate("box => (box.scrollLeft = 300, box.scrollLeft)") == 300
    assert name.bounding_box()["x"] == before


TASKS = {
    "classify": (
        {"threshold": {"class": NASTY[0], "wanted": 0.95, "value": 0.2, "recall": 0.96, "false_alarms": 0.125}},
        ["95% of <b>x</b>", "96.0%", "12.5%", "false alarms"],
    ),
    "multilabel": (
        {"per_label": [{"name": "<u>", "average_precision": p, "positives": 5, "labels": 20} for p in (0.5, None)]},
        ["weakest on <u>", "5 of 20", "not measured", "guessing reaches 25%"],
    ),
    "regress": (
        {"regression": {"column": "<u>", "mean_absolute_error": 2e-4, "coverage": 0.88, "points": [[1e-3] * 4] * 2}},
        ["explains 75%", "0.750", "true <u>", "0.0002", "88%"],
    ),
    "anomaly": (
        {"anomaly": {"threshold": 2, "recall": 0.5, "false_alarms": 0, "good_scores": [1], "bad_scores": [0.5, 3]}},
        ["50.0%", "false alarms", "flagged at 3", "<u>.png"],
    ),
}


@pytest.mark.parametrize("task", TASKS)
def test_each_task_is_put_in_its_own_words(task, record, tab, tmp_path):
    own, phrases = TASKS[task]
    example = {"name": "<u>.png", "label": "crack", "score": 3, "image": PICTURE, "heat": PICTURE}
    more = (
        {"labels": 40, "curve": [[0.1, 1, 0.4], [0.2, 0.96, 0.125]]} if task == "classify" else {"examples": [example]}
    )
    common = {key: record[key] for key in ("name", "format", "kind", "command", "verdict")}
    common |= {"task": task, "metric": "metric", "score": 0.75, "accuracy_error": 0.02}
    own = {key: value | more if isinstance(value, dict) else value for key, value in own.items()}
    text = shown(tab, tmp_path, common | own).locator("main").inner_text()
    assert [phrase for phrase in phrases if phrase not in text] == []


def test_the_commands_on_the_page_work(fitted, tab, tmp_path, command, monkeypatch):
    page = opened(tab, f"{fitted.out}/report.html")
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "new-images", 3)
    label, *_, use = map(shlex.split, page.locator("#next pre").all_inner_texts())
    root = Path(fitted.out).parent
    assert label == ["selftaught", "label", str(root / "train"), "--out", str(root / "train.csv")]
    assert command(*use[1:])["images"] == 3
    _, *words = shlex.split(page.locator("#training pre").text_content())
    words[words.index(fitted.out)] = tmp_path / "again"
    command(*words)
    assert same_weights(selftaught.load(tmp_path / "again/pretrained"), selftaught.load(f"{fitted.out}/pretrained"))


@pytest.mark.parametrize(
    "line",
    [
        "fit 'my images' --train l.csv --out r --labels-per-class 3 --minutes 2",
        "fit 'my images' --train labelled --out r",
        "fit 'my images' --out r --task anomaly",
        "adapt 'my images' --out r",
        "distill teacher 'my images' --out r",
        "finetune model --train 'my images' --out r --task segment",
    ],
)
def test_every_next_step_is_a_command(line):
    run = {"kind": line.split()[0], "command": f"selftaught {line}", "advice": "With --minutes 7 and the same --out"}
    for step in steps_after(run):
        _, name, *words = shlex.split(step.command)
        given = typer.main.get_command(app).commands[name].make_context(name, words).params
        assert "r" in (given.get("model"), given.get("out"))
        assert given.get("images") in ("my images", "new-images", None)
        assert (given.get("minutes") == 7) == ("--minutes 7" in step.reason)


@pytest.mark.parametrize("width", [1280, 360])
def test_runs_side_by_side(width, fitted, run, classifier, tab, tmp_path, command):
    done = command("report", fitted.out, run, classifier, "--out", tmp_path / "all.html")
    page = opened(tab, done["out"], width)
    assert page.locator(".verdict").all_inner_texts() == done["verdicts"]
    assert page.locator("#quality h2").all_inner_texts() == [Path(each).name for each in (fitted.out, run, classifier)]
    assert page.locator("#history svg").first.locator("polyline").count() == 3
    assert "different images" in page.locator("#doubt").inner_text()


def test_only_runs_on_the_same_images_are_compared_without_a_warning(record, tab, tmp_path):
    assert not shown(tab, tmp_path, record, record).locator("#doubt").count()
    assert shown(tab, tmp_path, record, record | {"scored": "other"}).locator("#doubt").count()


def test_refusals(run, classifier, tmp_path, refusal):
    (tmp_path / "mine.html").write_text("<p>mine")
    assert "exists" in refusal("report", run, "--out", tmp_path / "mine.html")
    assert "own report" in refusal("report", run, "--out", classifier / "report.html")
    assert "not a finished training run" in refusal("report", tmp_path)
