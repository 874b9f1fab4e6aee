"""Anomalies from good images, heat maps, and masks from a head on patches."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from samples import read_rows, untrained, write_image, write_scenes
from sklearn.metrics import roc_auc_score

import selftaught
from selftaught.data.clips import find_frames
from selftaught.features.bank import Bank, far_apart, with_relatives
from selftaught.features.detail import ENOUGH, choose_detail, tile_counts
from selftaught.features.plan import Rung
from selftaught.model import AnomalyModel
from selftaught.model.heatmaps import evidence
from selftaught.model.patches import smoothed
from selftaught.model.task_nets import Options
from selftaught.tasks.anomaly_verdict import auroc

CPU = torch.device("cpu")
TINY = {"task": "anomaly", "backbone": "tiny", "weights": "random", "size": 32}


def spot_of(number):
    """The top and left of the spot on a spoiled part."""
    return np.random.default_rng(number).integers((2, 2), (48, 60))


def write_parts(folder, count, first=0, spoiled=False):
    """Grey stripes on 60 x 72 pixels; if `spoiled`, with a red spot of 10."""
    for number in range(first, first + count):
        rng = np.random.default_rng(number)
        phases = rng.uniform(0.3, 0.4) * np.arange(72) + rng.uniform(-0.1, 0.1) * np.arange(60)[:, None]
        values = 0.5 + 0.3 * np.sin(phases + rng.uniform(0, 7))[..., None] + 0.02 * rng.random((60, 72, 3))
        top, left = spot_of(number)
        values[top : top + 10 * spoiled, left : left + 10] = (1, 0, 0)
        write_image(folder / str(number), values)
    return folder


def peaks_on_spots(maps, numbers):
    """The share of the maps whose peak is within 8 pixels of the spot's middle."""
    peaks = [(np.unravel_index(heat.argmax(), heat.shape) + np.array(0.5)) / heat.shape * (60, 72) for heat in maps]
    return np.mean([np.abs(peak - spot_of(n) - 5).max() <= 8 for peak, n in zip(peaks, numbers, strict=True)])


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    root = tmp_path_factory.mktemp("parts")
    write_parts(root / "good", 40)
    write_parts(root / "test" / "good", 20, 100)
    write_parts(root / "test" / "spot", 10, 200, spoiled=True)
    return root


@pytest.fixture(scope="module")
def fitted(parts):
    """A model in 2 x 2 tiles, from good images among which are two bad ones and a copy of a test image."""
    good = write_parts(shutil.copytree(parts / "good", parts / "mixed"), 2, 300, spoiled=True)
    shutil.copy(parts / "test" / "good" / "100.png", good / "copy.png")
    return selftaught.fit(good, out=parts / "run", test=parts / "test", tile=32, **TINY)


def test_anomalies_are_found_despite_bad_images_among_the_good(fitted, parts, capsys):
    assert (fitted.metric, fitted.score, fitted.recall["spot"]) == ("AUROC", 1, 1) and fitted.false_alarms <= 0.2
    left_out = {item.path for item in fitted.left_out}
    assert {"300.png", "301.png", "copy.png"} <= left_out and len(left_out) <= 5  # rare good ones may join them
    assert fitted.chosen == "tiny at 64 px, in 4 tiles" and "300.png" in fitted.warnings[0]
    found = selftaught.load(fitted.out).predict(parts / "test" / "spot")
    assert peaks_on_spots(found.heat, range(200, 210)) >= 0.8
    report = json.loads((parts / "run" / "report.json").read_text())
    assert report["anomaly"]["bad_scores"] == pytest.approx(found.scores, abs=1e-4)
    assert report["anomaly"]["examples"][0]["heat"] in (parts / "run" / "report.html").read_text()
    assert selftaught.fit(parts / "mixed", out=parts / "run", test=parts / "test", tile=32, **TINY) == fitted
    assert "is finished" in capsys.readouterr().err


def test_the_command_python_and_onnx_agree(fitted, parts, tmp_path, command):
    onnxruntime = pytest.importorskip("onnxruntime")
    command("predict", fitted.out, parts / "test", "--out", tmp_path / "found.csv")
    model = selftaught.load(fitted.out)
    found = model.predict(parts / "test")
    rows = read_rows(tmp_path / "found.csv")
    assert {key: [row[key] for row in rows] for key in ("path", "label", "score")} == {
        key: list(map(str, column)) for key, column in found.columns().items()
    }
    (file,) = command("export", fitted.out, "--out", tmp_path / "model.onnx")["files"]
    pictures = [Image.open(parts / "test" / name) for name in found.paths]
    images = np.stack([each.resize((64, 64), Image.Resampling.BICUBIC) for each in pictures]).transpose(0, 3, 1, 2)
    label, score, heat = onnxruntime.InferenceSession(file).run(None, {"images": images / np.float32(255)})
    assert [model.classes[number] for number in label] == found.labels and len(set(label)) == 2
    assert score == pytest.approx(found.scores, abs=1e-4) and heat == pytest.approx(found.heat, abs=1e-4)
    assert model.predict(pictures[::-1]).scores == pytest.approx(found.scores[::-1], abs=1e-5)


def test_heat_maps_are_drawn_at_full_size_and_replace_only_their_own(fitted, parts, tmp_path, command, refusal):
    spoiled = shutil.copytree(parts / "test" / "spot", tmp_path / "spot")
    words = "predict", fitted.out, spoiled, "--out", tmp_path / "found.csv", "--heatmaps"
    before = (spoiled / "200.png").read_bytes()
    assert "change --heatmaps" in refusal(*words, spoiled)
    assert (spoiled / "200.png").read_bytes() == before and not (tmp_path / "found.csv").exists()
    assert [command(*words, spoiled / "maps")["images"] for _ in range(2)] == [10, 10]
    drawn, plain = (np.asarray(Image.open(spoiled / name), int) for name in ("maps/200.png", "200.png"))
    top, left = spot_of(200)
    changed = (drawn != plain).any(2)
    assert changed[top - 1, left + 5] and changed.mean() < 0.9


def test_what_anomaly_detection_cannot_use_is_named(fitted, parts, tmp_path, refusal):
    def said(images, *more):
        words = "--task=anomaly", "--backbone=tiny", "--weights=random", "--out", tmp_path / "run"
        return refusal("fit", images, *words, *more)

    one = write_parts(tmp_path / "one", 1)
    assert "only one good image" in said(one)
    Image.open(one / "0.png").save(one / "again.bmp")
    assert "copies" in said(one)
    assert f"Give {parts / 'test' / 'good'}" in said(parts / "test")
    assert "Leave --train out" in said(parts / "good", "--train", parts / "test")
    assert "between 0 and 1" in said(parts / "good", "--set=false_alarms=5")
    test = shutil.copytree(parts / "test", tmp_path / "test")
    (test / "good").rename(test / "fine")
    assert "no class 'good'" in said(parts / "good", "--test", test)
    assert not (tmp_path / "run").exists()
    assert "only as --format onnx" in refusal("export", fitted.out, "--out", tmp_path / "timm")


def test_the_default_encoder_on_a_few_images_says_what_they_cannot_promise(stand_in, tmp_path):
    done = selftaught.fit(write_parts(tmp_path / "good", 4), out=tmp_path / "run", task="anomaly", size=56)
    assert (done.score, done.false_alarms) == (None, pytest.approx(0.2)) and "at least 19" in done.warnings[0]
    assert selftaught.load(done.out).predict(tmp_path / "good").labels == ["good"] * 4


@torch.no_grad()
def test_tiles_are_put_together_in_their_places():
    net = untrained().eval()
    whole = torch.rand(2, 3, 48, 48)
    rows = [
        torch.cat([F.layer_norm(net.maps(tile)[1].permute(0, 2, 3, 1), [64]) for tile in row.chunk(3, 3)], dim=2)
        for row in whole.chunk(3, 2)
    ]
    expected = smoothed(torch.cat(rows, dim=1).permute(0, 3, 1, 2)).flatten(2).mT
    torch.testing.assert_close(AnomalyModel(net, Options(16, stages=(1,), tiles=3)).patches(whole), expected)


def test_relatives_are_held_out_together_so_the_threshold_holds_on_new_objects():
    generator = torch.Generator().manual_seed(0)
    objects = torch.randn(460, 16, 24, generator=generator)
    twice = objects[:60].repeat(2, 1, 1) + 0.2 * torch.randn(120, 16, 24, generator=generator)
    units = with_relatives(twice, (4, 4), np.arange(120))
    assert (units[:60] == units[60:]).all() and len(set(units)) == 60

    def false_alarms(units):
        bank = Bank.fit(twice, (4, 4), units, CPU)
        distances = 1 - (F.normalize(objects[60:] - bank.centre, dim=2) @ bank.patches.T).amax(2)
        scores = smoothed(distances.view(-1, 1, 4, 4)).flatten(1).sort().values[:, -3:].mean(1)
        return (scores > bank.threshold(0.1)[0]).float().mean()

    assert 0.03 < false_alarms(units) < 0.2 and false_alarms(np.arange(120)) > 0.9


def test_the_bank_is_bounded_and_keeps_rare_patches():
    generator = torch.Generator().manual_seed(0)
    common = F.normalize(torch.ones(2000, 30) + 0.1 * torch.randn(2000, 30, generator=generator))
    rows = far_apart(torch.cat([torch.eye(30)[:10], common]), 70).tolist()
    assert len(rows) == len(set(rows)) == 70 and set(range(10)) <= set(rows)


@given(st.lists(st.integers(0, 5), min_size=1), st.lists(st.integers(0, 5), min_size=1))
def test_auroc_is_scikit_learns(good, bad):
    expected = roc_auc_score([0] * len(good) + [1] * len(bad), good + bad)
    assert auroc(np.array(good), np.array(bad)).value == pytest.approx(expected)


def test_time_buys_enough_images_first_and_then_tiles():
    rungs = [Rung("net", 112, 0.025, 0, 0), Rung("net", 224, 0.1, 0, 0)]
    assert tile_counts(300, 224) == [1] and tile_counts(900, 224) == [1, 2, 3, 4]
    plans = [choose_detail(rungs, [1, 2, 3, 4], 0, 500, 0, seconds, 0) for seconds in (3, 20, 45, 600)]
    assert [(plan.size, plan.tiles) for plan in plans] == [(112, 1), (224, 1), (224, 2), (224, 4)]
    assert min(plan.images for plan in plans) >= ENOUGH


@pytest.mark.parametrize("adapted", [False, True])
def test_a_classifier_shows_the_spot_from_image_labels_alone(adapted, stand_in, parts, tmp_path, command):
    if adapted:
        selftaught.fit(parts / "good", parts / "test", tmp_path / "run", size=112)
    else:
        selftaught.finetune("random:tiny", parts / "test", tmp_path / "run", size=64, steps=8, domain="upright")
    new = write_parts(tmp_path / "new", 8, 400, spoiled=True)
    words = "predict", tmp_path / "run", new, "--out", tmp_path / "found.csv", "--heatmaps", tmp_path / "maps"
    assert command(*words)["counts"] == {"spot": 8}
    assert Image.open(tmp_path / "maps" / "400.png").size == (72, 60)
    assert peaks_on_spots(evidence(selftaught.load(tmp_path / "run"), find_frames(new)), range(400, 408)) >= 0.75


def test_the_head_on_patches_is_kept_where_fine_tuning_does_worse(tmp_path, command):
    train, test = write_scenes(tmp_path / "train", 5), write_scenes(tmp_path / "test", 4, first=100)
    words = "finetune", "random:vit_mini_patch4", "--task=segment", "--train", train, "--steps=1", "--size=32"
    done = command(*words, "--test", test, "--out", tmp_path / "run")
    assert done["probe_kept"] and (done["labels"], done["held_out"]) == (5, 1) and done["miou"] > 0.8
    command("predict", tmp_path / "run", test / "images", "--out", tmp_path / "masks")
    found, truth = (
        np.stack([Image.open(path) for path in sorted(folder.glob("*.png"))]) > 0
        for folder in (tmp_path / "masks", test / "masks")
    )
    assert (found & truth).sum() / (found | truth).sum() == pytest.approx(done["iou"]["255"])
    # Other test images are scored by the same head, though the run's training is done.
    next((test / "images").iterdir()).unlink()
    again = command(*words, "--test", test, "--out", tmp_path / "run")
    assert again["probe_kept"] and again["miou"] == pytest.approx(done["miou"], abs=0.05)
