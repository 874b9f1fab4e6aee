"""What counts as a copy, and that no copy reaches a score."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from samples import untrained, write_classes, write_labels, write_scenes

import selftaught
from selftaught.data.files import find_images
from selftaught.data.labels.classes import read_labels
from selftaught.data.store import open_store
from selftaught.evaluation import fit_ridge, lookalikes
from selftaught.evaluation.comparison import balanced_mean
from selftaught.evaluation.splits import assign_folds
from selftaught.tasks.label_order import in_neutral_order
from selftaught.tasks.labelled import Labelled, draw_labels
from selftaught.tasks.splits import unseen

TURNS = [None, *Image.Transpose]
FORMS = ["lossless", "re-saved", "resized"]


def picture(seed, size=(64, 48)):
    """A random picture with detail at several scales."""
    rng = np.random.default_rng(seed)
    layers = (Image.fromarray(rng.integers(0, 256, (cells, cells, 3), np.uint8)) for cells in (4, 12))
    return Image.blend(*(layer.resize(size, Image.Resampling.BICUBIC) for layer in layers), 0.35)


def save(image, path, turn=None, form="lossless"):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = image if turn is None else image.transpose(turn)
    image = image.resize((image.width * 3 // 4, image.height * 3 // 4)) if form == "resized" else image
    image.save(path.with_suffix(".png" if form == "lossless" else ".jpg"), quality=85)


def write_pictures(folder, seeds, **how):
    for seed in seeds:
        save(picture(seed), folder / "ab"[seed % 2] / str(seed), **how)
    return folder


def labelled(folder):
    labels = in_neutral_order(read_labels(folder))
    return Labelled.of(labels, open_store(find_images(folder), 16))


@pytest.mark.parametrize("form", FORMS)
def test_all_eight_turns_are_copies_and_stay_in_one_fold(form, run, tmp_path):
    for seed in range(40):
        for number, turn in enumerate(TURNS):
            save(picture(seed), tmp_path / "ab"[seed % 2] / f"{seed}-{number}", turn, form if number else "lossless")
    for found in (selftaught.inspect(tmp_path), selftaught.search(run, tmp_path)):
        assert [(len(names), len({name.split("-")[0] for name in names})) for names in found.duplicates] == [
            (8, 1)
        ] * 40

    data = labelled(tmp_path)
    features, targets, units = data.features(untrained()), data.targets, data.units()
    folds, hits = assign_folds(data.labels.targets, units, 3), np.zeros(len(data))
    for held in (folds == fold for fold in range(3)):
        hits[held] = (fit_ridge(features[~held], targets[~held], 2)(features[held]).argmax(1) == targets[held]).numpy()
    accuracy = balanced_mean(hits, data.labels.targets, units)
    assert len(set(units)) == 40 and abs(accuracy.value - 0.5) < 2 * accuracy.error  # the labels mean nothing


@pytest.mark.parametrize("channels", [1, 3, 12])
def test_pruning_loses_no_pair(channels, monkeypatch):
    monkeypatch.setattr(lookalikes, "BLOCK", 16)
    torch.manual_seed(0)
    first = torch.rand(100, channels, 1, 1) + 0.2 * torch.rand(100, channels, 6, 6)
    second = torch.stack([lookalikes.turned(x, n % 8) for n, x in enumerate(first + 0.05 * torch.randn_like(first))])
    rows, columns = torch.cartesian_prod(torch.arange(100), torch.arange(100)).T
    close = lookalikes.closest_turn(first[rows], second[columns], 8)[0] <= 0.1
    found = torch.cat(list(lookalikes.nearby(first, second, torch.full((100,), 0.1))), 1)
    assert set(zip(rows[close].tolist(), columns[close].tolist(), strict=True)) <= set(map(tuple, found.T.tolist()))
    assert close.sum() >= 100 and found.shape[1] < 5000


@pytest.mark.parametrize("form", FORMS)
def test_turned_copies_of_test_images_are_kept_out_and_named(form, run, tmp_path, capsys):
    train = write_pictures(tmp_path / "train", range(12))
    test = write_pictures(tmp_path / "test", range(10, 16), turn=Image.Transpose.ROTATE_90, form=form)
    assert len(selftaught.inspect(train, test=test).test_copies) == 2
    tuned = selftaught.finetune(run, train, tmp_path / "run", test=test, steps=1)
    assert "kept out of training: 2 (a/10.png, b/11.png)" in capsys.readouterr().err
    scored = selftaught.evaluate(run, train, test)
    assert tuned.labels == scored.train_images == 10
    assert [item.path for item in tuned.left_out] == [item.path for item in scored.left_out] == ["a/10.png", "b/11.png"]


@pytest.mark.parametrize(
    ("side", "noise", "flaw"), [(32, 0, "crack"), (128, 2, "crack"), (512, 2, "crack"), (96, 1, "stain")]
)
def test_parts_that_differ_by_a_flaw_are_not_copies(side, noise, flaw, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(20):
        part = Image.new("RGB", (side, side), (40, 40, 40))
        corner = rng.uniform(0.02, 0.3, 2) * side
        draw = ImageDraw.Draw(part)
        draw.ellipse([*corner, *(corner + rng.uniform(0.55, 0.68, 2) * side)], fill=(180, 180, 180))
        for name in ("good", "bad"):
            values = np.array(part) + rng.normal(0, noise, (side, side, 1))
            save(Image.fromarray(values.clip(0, 255).astype(np.uint8)), tmp_path / name / str(number))
            box = [*(corner + 0.25 * side), *(corner + 0.33 * side)]
            draw.line(box, fill=(110, 110, 110)) if flaw == "crack" else draw.ellipse(box, fill=(205, 170, 165))
    save(Image.open(tmp_path / "bad" / "3.png"), tmp_path / "bad" / "again", form="re-saved")
    assert selftaught.inspect(tmp_path).duplicates == [["bad/3.png", "bad/again.jpg"]]
    assert len(labelled(tmp_path)) == 41


@pytest.mark.parametrize("form", FORMS)
def test_one_picture_under_two_labels_is_named_and_left_out(form, run, tmp_path, capsys):
    train, test = write_pictures(tmp_path / "train", range(12)), write_pictures(tmp_path / "test", range(20, 26))
    save(picture(0), train / "b" / "again", form=form)
    save(picture(20), test / "b" / "twice", form=form)
    save(picture(2), train / "b" / "mirrored", Image.Transpose.FLIP_LEFT_RIGHT)  # which may well be of another class
    data = labelled(train)
    assert len(data) == 12 and [item.path.split(".")[0] for item in data.left_out] == ["a/0", "b/again"]
    assert "different labels, left out: 2 (a/0.png, b/again" in capsys.readouterr().err
    scored = selftaught.evaluate(run, train, test)
    assert (scored.train_images, scored.test_images, len(scored.left_out)) == (12, 5, 4)
    assert "b/again" in selftaught.inspect(train, train=train).warnings[0]


@pytest.mark.parametrize("form", FORMS)
def test_a_model_knows_copies_of_what_it_learned(form, run, tmp_path):
    train = write_pictures(tmp_path / "train", range(12))
    selftaught.finetune(run, train, tmp_path / "run", steps=1)
    test = write_pictures(tmp_path / "test", range(8, 18), turn=Image.Transpose.TRANSPOSE, form=form)
    scored = selftaught.evaluate(tmp_path / "run", test=test)
    assert sorted(item.path.split(".")[0] for item in scored.left_out) == ["a/10", "a/8", "b/11", "b/9"]


@pytest.mark.parametrize("part", ["#xywh=0,0,32,24", "#xywh=32,0,32,24", "#xywh=5,5,20,20", ""])
def test_nor_is_it_scored_on_other_parts_of_a_scene(part, run, tmp_path):
    write_pictures(tmp_path / "scenes", range(4))

    def sheet(name, parts):
        rows = [(f"scenes/{'ab'[n % 2]}/{n}.png{part}", "ab"[n % 2]) for n in range(4) for part in parts]
        return write_labels(tmp_path / name, rows)

    selftaught.finetune(run, sheet("train.csv", ["#xywh=0,0,32,24", "#xywh=0,24,32,24"]), tmp_path / "run", steps=1)
    other = write_pictures(tmp_path / "other", range(10, 14))
    with pytest.raises(selftaught.UserError, match="all these test images"):
        selftaught.distill(
            tmp_path / "run", other, tmp_path / "student", test=sheet("test.csv", [part]), backbone="tiny"
        )


def test_digests_of_tiles_from_earlier_releases_still_count(tmp_path):
    save(picture(0), tmp_path / "scene")
    tiles = read_labels(write_labels(tmp_path / "l.csv", [(f"scene.png#xywh={x},0,32,32", x) for x in (0, 32)]))
    model = untrained()
    model.labelled = frozenset(tiles.files.take([0]).hashes())
    assert list(unseen(tiles, model).files) == ["scene.png#xywh=32,0,32,32"]


@pytest.mark.parametrize(("task", "labels"), [("segment", ""), ("detect", "boxes.json")])
def test_nor_on_masks_or_boxes_whose_images_are_saved_anew(task, labels, run, tmp_path):
    first, other = (write_scenes(tmp_path / str(start), 4, start) for start in (0, 100))
    selftaught.finetune(run, first / labels, tmp_path / "run", task=task, steps=1)
    for path in first.glob("images/*"):
        Image.open(path).copy().save(path, compress_level=0)
    with pytest.raises(selftaught.UserError, match="all these test images"):
        selftaught.finetune(tmp_path / "run", other / labels, tmp_path / "b", test=first / labels, task=task, steps=1)


@pytest.mark.parametrize("same_names", [False, True])
def test_renaming_a_class_changes_no_draw_fold_or_score(same_names, run, held_out, tmp_path):
    train, test = write_classes(tmp_path / "train", 31), shutil.copytree(held_out, tmp_path / "test")
    for folder in train.iterdir() if same_names else ():
        for number, path in enumerate(sorted(folder.iterdir())):
            path.rename(folder / f"{number}.png")

    def outcome():
        data = labelled(train)
        drawn = data.take(draw_labels(data.labels, 4, None, 1))
        folds = assign_folds(drawn.labels.targets, drawn.units(), 3)
        return list(drawn.labels.files.hashes()), folds.tolist(), selftaught.evaluate(run, train, test).few_labels

    before = outcome()
    for folder in (train, test):
        (folder / "across").rename(folder / "zebra")
    assert outcome() == before
