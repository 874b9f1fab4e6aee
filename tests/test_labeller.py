"""`label` without a browser: the sheet, the choice of images, the estimate, and whom the server answers."""

import http.client
import io
import json
import os
from urllib.parse import quote, urlsplit

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from samples import pattern, read_rows, write_classes, write_image, write_labels
from scipy.stats import binomtest

import selftaught
from selftaught.active.guesser import Guesser
from selftaught.active.notes import Notes
from selftaught.active.pictures import Picture, Pictures
from selftaught.active.pool import Pool, growing, images_to_label
from selftaught.active.record import RECORDS, Answer, Change
from selftaught.active.screens import View
from selftaught.active.session import Session
from selftaught.data.files import Files, find_images
from selftaught.data.labels.classes import read_labels
from selftaught.data.labels.hints import Hints
from selftaught.data.labels.values import MARKED, read_values
from selftaught.data.survey import survey
from selftaught.data.vectors import VectorCache
from selftaught.errors import Damaged, UserError
from selftaught.evaluation.coverage import worth_labelling
from selftaught.evaluation.progress import accuracy_of
from selftaught.features.summaries import with_words
from selftaught.labeller.server import listen, serving
from selftaught.model.registry import open_model

KINDS = np.array([3 if row % 100 == 57 else row % 3 for row in range(1200)])  # the last kind is 1% of them


@pytest.fixture(autouse=True)
def no_settling(monkeypatch):
    monkeypatch.setattr("selftaught.active.sheet.SETTLING", 0)


def session_on(sheet, files, task="classify"):
    return Session(RECORDS[task](sheet, files, Notes(sheet), Hints()), files)


def give(session, labels, was=None):
    was = Answer({was: True} if was else {})
    return session.change([Change(name, was, Answer({label: True})) for name, label in labels.items()])


def saved(sheet):
    return {row["path"].rpartition("/")[2]: row["label"] for row in read_rows(sheet) if row["label"]}


@pytest.fixture
def made_up(tmp_path):
    """A session on clusters of made-up features. An image's name is its row."""
    noise = torch.randn(len(KINDS), 32, generator=torch.Generator().manual_seed(0))
    features = 3.5 * F.one_hot(torch.tensor(KINDS), 32) + noise
    files = Files.of(tmp_path, map(str, range(len(KINDS))))
    session = session_on(tmp_path / "labels.csv", files)
    session.pool = Pool(files, F.normalize(features - features.mean(0)), None, None)
    return session


def answer_truly(session, cards):
    answers = [Answer({f"k{KINDS[int(card.name)]}": True}, "at random" * card.random) for card in cards]
    session.change([Change(card.name, card.answer, now) for card, now in zip(cards, answers, strict=True)])


@pytest.fixture
def four(tmp_path):
    for name in "abcd":
        write_image(tmp_path / "images" / name, pattern("spots", ord(name)))
    return find_images(tmp_path / "images")


def test_the_users_rows_columns_and_separator_stay(four, tmp_path):
    sheet = tmp_path / "labels.csv"
    sheet.write_text('\ufeffnote;path;label\r\n"x;y";images/a.png;\r\nfar;elsewhere/z.png;cat\r\n')
    session = session_on(sheet, four)
    give(session, {"a.png": "=1+1", "b.png": "cat"})
    session.change_class("cat", "big cat")
    assert sheet.read_text().splitlines() == [
        "\ufeffnote;path;label;picked",
        '"x;y";images/a.png;\'=1+1;',
        "far;elsewhere/z.png;big cat;",
        ";images/b.png;big cat;",
    ]
    assert session_on(sheet, four).record.counts() == {"big cat": 1, "=1+1": 1}


def test_a_spreadsheet_that_saves_an_old_copy_loses_nothing(four, tmp_path):
    session = session_on(sheet := tmp_path / "labels.csv", four)
    give(session, {"a.png": "cat", "b.png": "dog"})
    opened = sheet.read_text()
    give(session, {"c.png": "cat"})
    sheet.write_text(opened.replace("dog", "wolf"))
    give(session, {"d.png": "cat"})
    assert saved(sheet) == {"a.png": "cat", "b.png": "wolf", "c.png": "cat", "d.png": "cat"}
    assert read_labels(sheet).classes == ("cat", "wolf") and session.status().restored == 1


def test_nor_does_one_that_saves_while_the_server_is_down(four, tmp_path):
    with Notes(sheet := tmp_path / "labels.csv").alone():
        give(session := session_on(sheet, four), {"a.png": "cat"})
        opened = sheet.read_text()
        give(session, {"b.png": "dog"})
    sheet.write_text(opened)
    assert session_on(sheet, four).record.counts() == {"cat": 1, "dog": 1}
    sheet.unlink()
    assert session_on(sheet, four).record.labelled() == 0


def test_remarks_survive_and_a_column_that_labelling_needs_is_refused(four, tmp_path):
    (sheet := tmp_path / "labels.csv").write_text('path, rust, seen by, note\nimages/a.png, 1, , "blurred, dark"\n')
    assert session_on(sheet, four, "multilabel").record.classes == ["rust"]
    assert read_rows(sheet)[0]["note"] == "blurred, dark"
    sheet.write_text("path,label,picked\nimages/a.png,cat,2026-05-01\n")
    with pytest.raises(UserError, match="column picked"):
        session_on(sheet, four)


def test_a_sheet_that_cannot_be_read_is_never_written_over(four, tmp_path):
    session = session_on(sheet := tmp_path / "labels.csv", four)
    sheet.write_bytes(latin := "path,label\nimages/a.png,café\n".encode("latin-1"))
    for _ in range(2):
        with pytest.raises(Damaged, match="CSV UTF-8"):
            give(session, {"b.png": "dog"})
    assert sheet.read_bytes() == latin


def test_a_second_tab_cannot_replace_a_label_that_it_has_not_seen(four, tmp_path):
    session = session_on(sheet := tmp_path / "labels.csv", four)
    give(session, {"a.png": "cat"})
    assert give(session, {"a.png": "dog", "b.png": "dog"}).conflicts == ["a.png"]
    assert give(session, {"b.png": "dog"}).conflicts == []  # as when a lost reply makes the page send it again
    give(session, {"b.png": "cat"}, was="dog")
    assert saved(sheet) == {"a.png": "cat", "b.png": "cat"}


@pytest.mark.parametrize("name", ["", "Cat", "unlabelled", "a.png", '["x"]'])
def test_a_name_that_would_be_misread_is_refused(name, four, tmp_path):
    session = session_on(tmp_path / "labels.csv", four)
    session.change_class(None, "cat")
    with pytest.raises(UserError, match="class"):
        session.change_class(None, name)


def test_several_labels_are_unknown_where_a_class_came_later(four, tmp_path):
    session = session_on(sheet := tmp_path / "labels.csv", four, "multilabel")
    give(session, {"a.png": "rust"})
    session.change([Change("b.png", Answer(), Answer({"rust": False, "spot": True}))])
    found = read_values(sheet, None, Hints(), MARKED)
    assert found.classes == ("rust", "spot")
    np.testing.assert_equal(found.values, [[1, np.nan], [0, 1]])


def test_columns_that_are_not_named_as_labels_are_left_alone(four, tmp_path):
    sheet = write_labels(tmp_path / "labels.csv", [("images/a.png", 0, 1)], header=("path", "rust", "checked"))
    session = Session(RECORDS["multilabel"](sheet, four, Notes(sheet), Hints(label_column="rust")), four)
    session.change([Change("a.png", Answer({"rust": False}), Answer({"rust": True, "spot": True}))])
    assert sheet.read_text().splitlines() == ["path,rust,checked,spot,picked", "images/a.png,1,1,1,"]


def test_each_label_is_guessed_from_the_rows_that_know_it():
    torch.manual_seed(0)
    x, values = F.normalize(torch.randn(14, 6)), torch.rand(14, 3).round()
    values[:5, 1] = torch.nan
    guesser = Guesser("multilabel", ("a", "b", "c"), x, values)
    for column in range(3):
        rows = [row for row in range(13) if values[row, column].isfinite()]
        alone = Guesser("multilabel", ("a",), x[rows], values[rows][:, [column]]).answers(None, x[13:])
        assert guesser.left_out(None).probabilities[13, column] == pytest.approx(alone.probabilities.item(), abs=1e-3)


def test_the_choice_covers_what_is_uncertain_and_skips_copies():
    groups = torch.arange(90) % 3
    features = F.normalize(
        F.one_hot(groups, 16) + 0.05 * torch.randn(90, 16, generator=torch.Generator().manual_seed(0))
    )
    labelled = F.normalize(torch.eye(16)[3:].repeat(2, 1))
    chosen = worth_labelling(features, np.arange(90), 2, labelled, torch.tensor([0.01, 1, 0.5])[groups])
    assert groups[chosen].tolist() == [1, 2]
    assert len(worth_labelling(torch.eye(16)[groups], np.arange(90), 9, labelled, torch.ones(90))) == 3


@pytest.mark.parametrize("right", [0, 7, 20])
def test_the_interval_is_wilsons(right):
    found = accuracy_of(np.arange(20) < right)
    assert (found.low, found.high) == pytest.approx(binomtest(right, 20).proportion_ci(method="wilson"), abs=1e-4)


def test_the_accuracy_comes_from_random_images_alone_and_levels_off(made_up):
    trend = []
    for _ in range(14):
        cards = made_up.screen(View()).cards
        assert len({card.name for card in cards}) == 20 and not any(card.guess for card in cards if card.random)
        answer_truly(made_up, cards)
        trend.append(made_up.status().progress)
    guesses = [next(iter(card.guess)) for card in cards if not card.random]
    assert guesses == sorted(guesses, key=made_up.record.classes.index)
    assert trend[0].accuracy is None and not trend[1].levelled and any(progress.levelled for progress in trend)
    learner = made_up._learner()
    truth = np.mean([learner.guess(str(row)) == {f"k{KINDS[row]}": True} for row in range(0, 1200, 2)])
    assert trend[-1].accuracy.images == 70 and trend[-1].accuracy.low < truth < trend[-1].accuracy.high


def test_the_random_images_labels_do_not_steer_the_choice(made_up):
    for _ in range(3):
        answer_truly(made_up, made_up.screen(View()).cards)
    before = {card.name for card in made_up.screen(View()).cards}
    random = [(name, was) for name, was in made_up.record.answers.items() if was.picked]
    made_up.change([Change(name, was, Answer({"k0": True}, "at random")) for name, was in random])
    assert {card.name for card in made_up.screen(View()).cards} == before


def test_one_example_leads_to_a_rare_class(made_up):
    answer_truly(made_up, made_up.screen(View()).cards)
    assert sum(KINDS[int(card.name)] == 3 for card in made_up.screen(View("like", "57")).cards) >= 6


def test_wrong_labels_are_suspect(made_up):
    give(made_up, {str(row): f"k{(KINDS[row] + (row in (4, 9))) % 3}" for row in range(54)})
    suspects = made_up.screen(View("suspect")).cards
    assert {card.name: card.guess for card in suspects[:2]} == {"4": {"k1": True}, "9": {"k0": True}}


def test_going_on_without_answers_shows_other_images(made_up):
    first, second = ({c.name for c in made_up.screen(View(start=n)).cards if not c.random} for n in (0, 20))
    assert len(first | second) == 30


def test_the_pool_grows_past_its_last_adaptation_and_bad_files(train, monkeypatch):
    monkeypatch.setattr("selftaught.active.pool.ADAPTED_AT", (8,))
    files = find_images(train)
    model = with_words(open_model("random:tiny", files), files)
    first, last = growing(model, Files.of(train, ["gone.png", *files]), files, ("shift",))
    assert (len(first.files), list(last.files)) == (31, list(files))
    assert [item.path for item in last.files.skipped] == ["gone.png"]
    np.testing.assert_allclose(last.features, last.model.embed(files).vectors, atol=1e-4)


def test_a_stray_is_the_most_unfamiliar(tmp_path):
    write_image(write_classes(tmp_path / "images", 30) / "stray", np.broadcast_to([1.0, 0, 0], (16, 16, 3)))
    session = session_on(tmp_path / "labels.csv", files := find_images(tmp_path / "images"))
    session.take(*growing(with_words(open_model("random:tiny", files), files), files, files, ("shift",)))
    assert session.screen(View("unfamiliar")).cards[0].name == "stray.png"


def test_a_name_that_is_not_utf8_is_skipped(four):
    (four.root / "a.png").rename(four.root / os.fsdecode(b"\xff.png"))
    files = images_to_label(four.root, None, 0)
    assert sorted(files) == ["b.png", "c.png", "d.png"] and "UTF-8" in files.skipped[0].reason


def test_dark_images_of_many_bands_can_be_seen(tmp_path):
    values = 0.1 * pattern("spots", 0, side=500, bands=8)
    values[:20, :20] = 1  # a cloud
    files = find_images(write_image(tmp_path / "scene", values))
    pictures = Pictures(files, survey(files))

    def shown(**wanted):
        return np.asarray(Image.open(io.BytesIO(pictures.encode(Picture("scene.tif", **wanted))[0])))

    assert shown().shape == (384, 384, 3) and 60 < np.median(shown()) < 140
    assert (shown(full=True)[..., 0] == shown(full=True, bands="4")[..., 1]).all()
    with pytest.raises(UserError, match="from 1 to 8"):
        shown(bands="9")


def test_the_server_answers_only_its_own_page(four, tmp_path):
    write_image(tmp_path / "private", pattern("spots", 0))
    session = session_on(sheet := tmp_path / "labels.csv", four)
    session.pictures = Pictures(four, survey(four))
    change = json.dumps({"changes": [{"name": "a.png", "was": {}, "now": {"marks": {"cat": True}}}]})
    with listen(0) as listener, serving(session, listener, "secret") as address:

        def status(path, body=None, **headers):
            connection = http.client.HTTPConnection(urlsplit(address).netloc)
            connection.request("POST" if body else "GET", path, body, headers)
            return connection.getresponse().status

        assert listener.getsockname()[0] == "127.0.0.1"
        assert status("/secret/image?name=a.png", Host="localhost:9000") == 200  # as through a tunnel
        for name in ("../private.png", str(tmp_path / "private.png")):
            assert status(f"/secret/image?name={quote(name)}") == 400
        assert status("/secret/page/../server.py") == 404
        assert status("/") == status("/guess/status") == status("/secret/status", Host="other.example") == 403
        for headers in ({"Origin": "http://other.example"}, {"Sec-Fetch-Site": "same-site"}):
            assert status("/secret/changes", change, **headers) == 403
        assert status("/secret/changes", "{") == status("/secret/changes", change.replace("a.png", "z.png")) == 400
        assert saved(sheet) == {}
        assert status("/secret/changes", change) == 200 and saved(sheet) == {"a.png": "cat"}


def test_a_backbone_of_ones_own_choice(train, tmp_path, monkeypatch, command):
    def label_a_screen(session, pools, fit):
        session.take(next(pools))
        give(session, {card.name: card.name.partition("/")[0] for card in session.screen(View()).cards})

    monkeypatch.setattr(Session, "work", label_a_screen)
    words = "--backbone", "tiny", "--weights", "random", "--port", 0, "--no-browser"
    done = command("label", train, "--out", tmp_path / "labels.csv", *words)
    assert (done["labels"], len(done["counts"]), len(read_labels(done["out"]))) == (20, 3, 20)


def test_finishing_several_labels_draws_on_the_pages_features(stand_in, train, tmp_path, monkeypatch):
    keys, fill = [], VectorCache.fill
    monkeypatch.setattr(VectorCache, "fill", lambda self, *rest: keys.append({*self.blocks}) or fill(self, *rest))

    def label_and_finish(session, pools, fit):
        keys.clear()
        session.take(next(pools))
        marks = {name: {"lines": "spots" not in name, "upright": "down" in name} for name in session.files.sample(20)}
        session.change([Change(name, Answer(), Answer(each)) for name, each in marks.items()])
        of_pool, keys[:] = keys[0], []
        assert fit().classes == ["lines", "upright"] and of_pool in keys

    monkeypatch.setattr(Session, "work", label_and_finish)
    selftaught.label(train, tmp_path / "labels.csv", task="multilabel", size=28, port=0, no_browser=True, device="cpu")
    assert selftaught.load(tmp_path / "labels-run").predict(train).probabilities.shape == (60, 2)


def test_refusals(four, tmp_path, refusal):
    words = "label", four.root, "--out", tmp_path / "labels.csv"
    assert ".csv" in refusal(*words[:3], tmp_path / "labels.xlsx")
    assert "multilabel" in refusal(*words, "--task", "regress")
    with listen(0) as taken:
        assert "another --port" in refusal(*words, "--port", taken.getsockname()[1])
    with Notes(words[3]).alone():
        assert "Another selftaught label" in refusal(*words)
    words[3].write_text("name,age\nx,3\n")
    assert "column of paths" in refusal(*words, "--port", 0) and words[3].read_text() == "name,age\nx,3\n"


@pytest.mark.parametrize(("task", "cells"), [("multilabel", ["1", "0", ""]), ("regress", ["0.5", "12", "3"])])
def test_suggest_carries_values_over(task, cells, train, tmp_path):
    rows = [(path, cells[n % 3], n % 2) for n, path in enumerate(sorted(train.glob("*/*"))[::3])]
    sheet = write_labels(tmp_path / "train.csv", rows, header=("path", "x", "y"))
    columns = ["x", "y"] if task == "multilabel" else ["x"]
    done = selftaught.suggest(
        "random:tiny", train, tmp_path / "s.csv", count=7, train=sheet, task=task, label_column=columns
    )
    assert len({*done.paths} - {path.relative_to(train).as_posix() for path, *_ in rows}) == 7
    assert [row["x"] for row in read_rows(tmp_path / "s.csv")] == [""] * 7 + [x for _, x, _ in rows]
