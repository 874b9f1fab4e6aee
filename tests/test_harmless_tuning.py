"""Fine-tuning uses no view that erases the labels, and returns nothing worse than the probe that it began from."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw
from samples import same_weights, untrained, write_classes

import selftaught
from selftaught.data.labels.classes import read_labels
from selftaught.data.store import open_store
from selftaught.method.supervised.finetune import STRONG
from selftaught.model.calibration import calibrate
from selftaught.tasks import safeguard
from selftaught.tasks.labelled import Labelled
from selftaught.training.view_choice import choose_views

RUINOUS = {"optimizer": "adamw", "lr": 1.0}


def write_pairs(folder, kind, count=100, seed=0):
    """Two classes that differ in one way alone."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        second = number % 2
        image = Image.fromarray(rng.integers(60, 140, (4, 4, 3), np.uint8)).resize((32, 32), Image.Resampling.BICUBIC)
        draw, (x, y) = ImageDraw.Draw(image), rng.integers(4, 12, 2)
        if kind == "hue":
            draw.ellipse([x, y, x + 16, y + 16], fill=(220, 90 + 30 * second, 40))
        elif kind == "shape":
            left, top = rng.integers(2, 14, 2)  # anywhere, so that no flip tells
            draw.ellipse([left, top, left + 16, top + 16], "white" if second else None, "white", width=2)
        else:
            draw.polygon([(x, y), (x + 16, y + 8), (x, y + 16)], fill="white")
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if second else image
            image = image.transpose(Image.Transpose.TRANSPOSE) if kind == "up" else image
        (folder / "ab"[second]).mkdir(parents=True, exist_ok=True)
        image.save(folder / "ab"[second] / f"{number}.png")
    return folder


def chosen(run):
    return json.loads((run / "run.json").read_text())["chosen"]["settings"]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("left", {"flip": 0.0, "turns": False}),
        ("up", {"turns": False}),
        ("hue", {"jitter": 0.0, "grey": 0.0}),
        ("shape", {}),
    ],
)
def test_only_views_that_erase_the_labels_are_dropped(kind, changes, tmp_path):
    labels, model, views = read_labels(write_pairs(tmp_path, kind)), untrained(size=32), replace(STRONG, turns=True)
    train = Labelled.of(labels, open_store(labels.files, 32))
    calibrate(model, train.source(model.device))
    assert choose_views(model, train, views) == replace(views, **changes)
    assert choose_views(model, train, views, fixed=("turns", "hue")) == views


def test_mirror_images_are_learned_and_taught(tmp_path):
    train, test = write_pairs(tmp_path / "train", "left"), write_pairs(tmp_path / "test", "left", 40, seed=1)
    done = selftaught.finetune("random:tiny", train, tmp_path / "run", test=test, steps=30)
    assert done.accuracy > 0.9 and chosen(tmp_path / "run")["flip"] == 0
    selftaught.distill(tmp_path / "run", train, tmp_path / "student", backbone="tiny", steps=1)
    assert chosen(tmp_path / "student")["flip"] == 0


@pytest.mark.parametrize("asked", [{"domain": "photo"}, {"set": {"flip": 0.5}}])
def test_views_that_the_user_asks_for_stay_but_do_no_harm(asked, tmp_path):
    train, test = write_pairs(tmp_path / "train", "left"), write_pairs(tmp_path / "test", "left", 40, seed=1)
    done = selftaught.finetune("random:tiny", train, tmp_path / "run", test=test, steps=20, **asked)
    assert chosen(tmp_path / "run")["flip"] == 0.5 and done.probe_kept and done.accuracy > 0.8


@pytest.mark.parametrize(("count", "held"), [(60, 0), (300, 50)])
def test_ruinous_training_gives_the_probe(count, held, run, held_out, tmp_path):
    train, out = write_classes(tmp_path / "train", count), tmp_path / "run"
    done = selftaught.finetune(run, train, out, test=held_out, steps=3, set=RUINOUS)
    assert done.probe_kept and done.labels == count and done.accuracy > 0.9
    assert done.held_out == pytest.approx(held, rel=0.1)
    assert "the probe is kept" in done.warnings[-1]
    saved = selftaught.load(out)
    assert selftaught.predict(out, held_out, tmp_path / "p.csv").images == 30
    assert np.mean(np.array(saved.predict(held_out).labels) == np.repeat(saved.classes, 10)) == done.accuracy

    other = write_classes(tmp_path / "other", 9, first=900)  # other test images change neither choice nor model
    assert selftaught.finetune(run, train, out, test=other, steps=3, set=RUINOUS).probe_kept
    assert same_weights(saved, selftaught.load(out))
    with pytest.raises(selftaught.UserError, match="all these test images"):
        selftaught.evaluate(out, test=train)


def test_held_out_labels_share_no_group_with_training(train, monkeypatch):
    monkeypatch.setattr(safeguard, "ENOUGH", 50)
    monkeypatch.setattr(safeguard, "HELD_OUT", (12, 20))
    labels = replace(read_labels(train), groups=(np.arange(60) % 15).astype(str))
    guard = safeguard.Safeguard.of(Labelled.of(labels, open_store(labels.files, 16)))
    assert len(guard.held_out) == 12 and not set(guard.held_out.labels.groups) & set(guard.train.labels.groups)
