"""`adapt`, the feature cache, and `fit` without any flag of training. A small untrained ViT stands in for DINOv2."""

import re
import runpy
import shutil
import time

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from samples import CLASSES, pattern, same_weights, write_classes, write_image, write_labels

import selftaught
from selftaught.features.changes import harmless
from selftaught.features.plan import Demand, Rung, make_plan
from selftaught.features.ridge import Ridge
from selftaught.features.spreading import Graph
from selftaught.model import Model
from selftaught.selection.spread import Spread
from selftaught.training.foundation import FOUNDATION


@pytest.fixture
def passes(stand_in, monkeypatch, tmp_path):
    """The number of pixels' worth of 224 px images in each batch that a backbone reads. The cache starts empty."""
    monkeypatch.setenv("SELFTAUGHT_CACHE", str(tmp_path / "cache"))
    seen, prepare = [], Model.prepare
    monkeypatch.setattr(Model, "prepare", lambda self, x: seen.append(x[:, 0].numel() / 224**2) or prepare(self, x))
    return seen


def quick_fit(images, out, **options):
    return selftaught.fit(images, options.pop("train", images), out, **{"size": 56, "device": "cpu"} | options)


def test_leaving_one_out_equals_fitting_without_it():
    torch.manual_seed(0)
    x, queries, y, weights = torch.randn(12, 20), torch.randn(12, 20), torch.randn(12, 3), torch.rand(12) + 0.5
    slow = [Ridge(x, y, weights * (torch.arange(12) != row)).probe(queries[row]) for row in range(12)]
    torch.testing.assert_close(Ridge(x, y, weights).left_out(queries), torch.stack(slow), atol=1e-3, rtol=1e-3)


def test_spreading_gains_on_clusters_and_ignores_absent_images():
    torch.manual_seed(0)
    classes = torch.arange(400) % 2
    x = F.normalize(4 * F.one_hot(classes, 24) + torch.randn(400, 24))  # one label is a poor guess of its centre
    rows, nobody = torch.arange(2), torch.zeros(0, dtype=torch.long)
    plain = Ridge(x[rows], F.one_hot(classes[rows]).float(), torch.ones(len(rows))).probe
    spread = Graph(x, [24]).head(rows, classes[rows], 2, nobody)
    assert (spread(x).argmax(1) != classes).sum() < (plain(x).argmax(1) != classes).sum() / 2
    absent = torch.tensor([row for row in range(400) if row not in rows])
    torch.testing.assert_close(
        Graph(x, [24]).head(rows, classes[rows], 2, absent).weight, plain.weight, atol=1e-4, rtol=0
    )


def test_a_change_that_swaps_the_classes_is_not_ignored():
    torch.manual_seed(0)
    targets = torch.arange(40) % 2
    x = F.one_hot(targets, 8) + 0.1 * torch.randn(40, 8)
    changed = {"mirror": x[:, [1, 0, *range(2, 8)]], "colour": x + 0.1 * torch.randn(40, 8)}
    assert harmless(x, changed, targets) == ("colour",)


def test_classes_that_are_mirror_images_stay_apart(stand_in, tmp_path, capsys):
    for number in range(60):
        ramp = np.linspace(0, 0.6, 16)[None, :, None] + 0.4 * pattern("spots", number)
        write_image(tmp_path / "images" / "lr"[number % 2] / str(number), ramp[:, :: 1 - 2 * (number % 2)])
    done = quick_fit(tmp_path / "images", tmp_path / "run", labels_per_class=10)
    assert done.score > 0.9 and "mirror" not in re.search("to ignore: .*", capsys.readouterr().err)[0]
    assert selftaught.load(tmp_path / "run").domain in ("upright", "photo")


def test_an_adapted_encoder_is_a_model_like_any_other(stand_in, train, held_out, tmp_path, command):
    run = tmp_path / "run"
    done = command("adapt", train, "--size=56", "--out", run)
    assert (done["images"], done["skipped"], done["ignores"]) == (60, [], ["shift"])
    assert command("adapt", train, "--size=56", "--out", run) == done
    assert command("evaluate", run, "--train", train, "--test", held_out)["linear"] > 0.9
    assert command("embed", run, held_out, "--out", tmp_path / "e.npz")["width"] == done["width"]
    assert command("search", run, train, "--query", train / "down" / "001.png")["matches"][0]["path"] == "down/001.png"
    assert len(command("suggest", run, train, "-n", 6, "--out", tmp_path / "s.csv")["paths"]) == 6
    assert command("distill", run, train, "--backbone=tiny", "--steps=2", "--out", tmp_path / "student")["steps"] == 2
    assert command("finetune", run, "--train", train, "--steps=1", "--out", tmp_path / "tuned")["labels"] == 60
    assert command("report", run)["verdicts"]


@pytest.mark.parametrize("start", ["run", "tiny", "test_resnet", "module"])
def test_any_backbone_adapts(start, stand_in, run, train, held_out, tmp_path):
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 5), torch.nn.ReLU()) if start == "module" else None
    options = {"weights": run} if start == "run" else {"backbone": module or start}
    selftaught.adapt(train, tmp_path, **options)
    assert selftaught.evaluate(tmp_path, train, held_out, backbone=module).linear > 0.8


def test_a_class_that_shows_in_one_band_alone(stand_in, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(40):
        values = 0.5 * rng.random((16, 16, 9))
        values[..., 4] += 0.3 * (number % 2)
        values[..., 7] += 0.3 * (1 - number % 2)  # public weights read these two bands as one
        write_image(tmp_path / "images" / str(number % 2) / str(number), values)
    assert quick_fit(tmp_path / "images", tmp_path / "run", labels_per_class=10).candidates[-1].accuracy > 0.95


@pytest.mark.parametrize("shape", [(16, 16), (12, 48)])
def test_exports_give_the_models_answers_without_the_pool(shape, stand_in, tmp_path):
    for path in write_classes(tmp_path / "images", 30).glob("*/*"):
        Image.open(path).resize(shape[::-1]).save(path)
    new = shutil.copy(tmp_path / "images" / "down" / "001.png", tmp_path / "new.png")
    assert "adapted" in quick_fit(tmp_path / "images", tmp_path / "run").chosen
    shutil.rmtree(tmp_path / "images")
    model = selftaught.load(tmp_path / "run", device="cpu")
    expected = model.predict([new]).probabilities
    assert model.preprocessing.input_shape == ((56, 56) if shape == (16, 16) else (28, 112))

    selftaught.export(tmp_path / "run", tmp_path / "timm")
    script = runpy.run_path(str(tmp_path / "timm" / "load.py"))
    x = script["load_image"](new)[None]
    np.testing.assert_allclose(script["load_model"]()(x).softmax(1).detach(), expected, atol=1e-4)
    with pytest.raises(RuntimeError, match="Missing key"):  # and not other features, in silence
        timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True)
    (path,) = selftaught.export(tmp_path / "run", tmp_path / "model.onnx").files
    found, *_ = onnxruntime.InferenceSession(path).run(None, {"images": (x * model.std + model.mean).numpy()})
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_an_image_passes_through_an_encoder_once(passes, tmp_path):
    images, model = write_classes(tmp_path / "images", 12), selftaught.load(f"public:{FOUNDATION}")
    first = model.embed(images).vectors
    write_classes(images.rename(tmp_path / "moved"), 3, first=900)
    passes.clear()
    second = selftaught.load(f"public:{FOUNDATION}").embed(tmp_path / "moved")
    assert sum(passes) == 3 and np.array_equal(second.vectors[["90" not in path for path in second.paths]], first)
    with torch.no_grad():
        model.backbone.norm.bias += 1
    assert not np.allclose(model.embed(tmp_path / "moved").vectors, second.vectors)
    assert selftaught.cache(clear=True).freed > 15 * 4 * model.width


def test_a_damaged_cache_gives_the_same_vectors(passes, train, tmp_path):
    model = selftaught.load(f"public:{FOUNDATION}")
    first = model.embed(train / "down").vectors
    (path,) = tmp_path.glob("cache/*/features/*.sqlite")
    for damaged in (path.read_bytes().replace(first[0].tobytes(), bytes(first[0].nbytes)), b"no database" * 99):
        path.write_bytes(damaged)
        np.testing.assert_allclose(model.embed(train / "down").vectors, first, atol=1e-4)


def test_other_labels_and_predictions_cost_no_pass_over_the_pool(passes, train, tmp_path):
    quick_fit(train, tmp_path / "run", labels_per_class=3, domain="upright")
    passes.clear()
    assert quick_fit(train, tmp_path / "run", labels_per_class=4, domain="upright").labels == 12
    assert sum(passes) <= 12 + 10  # the baseline's new labels, and the batches that time the encoder
    passes.clear()
    assert selftaught.predict(tmp_path / "run", train, tmp_path / "p.csv").images == 60 and not passes
    assert selftaught.evaluate(tmp_path / "run", test=train).test_images == 48 and not passes


def test_a_finished_run_follows_new_groups_another_precision_and_more_minutes(clock, train, tmp_path, capsys):
    rows = [(path, path.parent.name, number % 4) for number, path in enumerate(sorted(train.glob("*/*"))[::3])]
    sheet = write_labels(tmp_path / "labels.csv", [row[:2] for row in rows])

    def is_redone(**options):
        done = selftaught.fit(train, sheet, tmp_path / "run", domain="upright", **{"minutes": 0.6} | options)
        return "is finished" not in capsys.readouterr().err and done.candidates[-1].size

    assert is_redone() == 112 and not is_redone()
    write_labels(sheet, rows, ("path", "label", "patient_id"))
    assert is_redone()
    assert is_redone(precision="fp32") and selftaught.load(tmp_path / "run").precision == "fp32"
    assert is_redone(precision="fp32", minutes=3) == 224


def test_labels_of_pure_noise_score_as_chance(stand_in, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(120):
        write_image(tmp_path / "images" / str(number % 3) / str(number), rng.random((16, 16, 3)))
    done = quick_fit(tmp_path / "images", tmp_path / "run")
    assert all(abs(row.accuracy - 1 / 3) < 2.5 * row.error for row in done.candidates)


def test_the_verdict_uses_the_test_and_the_choice_does_not(stand_in, train, tmp_path):
    right = write_classes(tmp_path / "right", 20, first=300)
    wrong = write_classes(tmp_path / "wrong", 20, first=300, names=CLASSES[1:] + CLASSES[:1])
    first, second = (quick_fit(train, tmp_path / f"{test.name}-run", test=test) for test in (right, wrong))
    assert same_weights(selftaught.load(first.out), selftaught.load(second.out))
    assert first.score > 0.9 > 0.1 > second.score and first.metric == "balanced accuracy"
    assert re.search(r"accuracy is [\d.]+% ± [\d.]+ on 20 test images. The weakest .* would score 33%", first.verdict)
    found = selftaught.load(first.out).predict(right)
    assert first.accuracy == np.mean(
        [path.startswith(label) for path, label in zip(found.paths, found.labels, strict=True)]
    )


def test_a_killed_fit_leaves_a_model_and_resumes_to_the_same_one(passes, train, tmp_path, monkeypatch):
    straight = quick_fit(train, tmp_path / "straight", labels_per_class=5)
    selftaught.cache(clear=True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Spread, "held_out", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        quick_fit(train, tmp_path / "killed", labels_per_class=5)
    assert selftaught.load(tmp_path / "killed").classes == CLASSES
    assert quick_fit(train, tmp_path / "killed", labels_per_class=5).candidates == straight.candidates
    assert same_weights(selftaught.load(tmp_path / "killed"), selftaught.load(tmp_path / "straight"))


@pytest.fixture
def clock(passes, monkeypatch):
    """A clock on which nothing takes time but the encoder: a fifth of a second for an image at 224 px."""
    monkeypatch.setattr(time, "perf_counter", lambda: 0.2 * sum(passes))
    return time.perf_counter


def test_minutes_are_kept_and_more_of_them_carry_on(clock, tmp_path):
    images, test = write_classes(tmp_path / "images", 1200), write_classes(tmp_path / "test", 300, first=2000)
    sizes = []
    for minutes in (1, 3):
        began = clock()
        done = selftaught.fit(images, images, tmp_path / "run", labels_per_class=5, test=test, minutes=minutes)
        assert 0.5 * 60 * minutes < clock() - began < 60 * minutes
        assert "--minutes" in done.advice and f"only {done.measured_images} of the 300 test" in done.warnings[0]
        sizes.append((done.candidates[-1].size, done.images))
    assert sizes[1] > sizes[0]


def test_too_few_minutes_are_refused_at_once_with_the_number_needed(clock, train, tmp_path):
    with pytest.raises(selftaught.UserError, match="at least --minutes") as refusal:
        selftaught.fit(train, train, tmp_path / "run", minutes=0.2)
    assert clock() < 5 and not (tmp_path / "run").exists()
    needed = float(re.search(r"--minutes ([\d.]+)", str(refusal.value))[1])
    assert selftaught.fit(train, train, tmp_path / "run", minutes=needed).labels >= 6 and clock() < 5 + 60 * needed


@pytest.mark.parametrize("demand", [Demand(10**6, 100), Demand(10**6, 10**5, 10**5), Demand(300, 50, 70)])
@pytest.mark.parametrize("pace", [0.001, 0.1, 0.5])
def test_a_plan_fits_its_time_whatever_the_folder(demand, pace):
    rungs = [
        Rung("small", 112, pace / 4, pace, 600),
        Rung("small", 224, pace, 0, 600),
        Rung("large", 224, 4 * pace, pace, 1200),
    ]
    plan = make_plan(rungs, demand, 3, 160, None)
    (rung,) = (rung for rung in rungs if rung[:2] == (plan.backbone, plan.size))
    assert (plan.pool + plan.views) * rung.seconds + (plan.labels + plan.tests) * (rung.seconds + rung.extra) < 176


def test_added_images_join_the_pool():
    rungs = [Rung("small", 224, 0.1, 0, 600)]
    first = make_plan(rungs, Demand(300, 50), 3, 160, None)
    assert (first.pool, make_plan(rungs, Demand(500, 50), 3, 160, first).pool) == (300, 500)


def test_without_the_larger_encoders_weights_the_smaller_one_serves(stand_in, train, tmp_path, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr("selftaught.training.foundation.LARGER", {FOUNDATION: ("vit_base_patch14_dinov2", 1)})
    monkeypatch.setattr(timm, "create_model", lambda name, **rest: 1 / 0 if "base" in name else create(name, **rest))
    assert selftaught.adapt(train / "down", tmp_path, size=28, minutes=10).backbone == FOUNDATION


def test_bf16_stays_near_fp32_and_has_a_cache_of_its_own(stand_in, train, monkeypatch):
    monkeypatch.setattr("selftaught.model.network.best_precision", lambda device: "bf16")
    model = selftaught.load(f"public:{FOUNDATION}")
    exact = model.embed(sorted(train.glob("*/*"))[:2]).vectors
    model.precision = "bf16"
    assert 0 < np.linalg.norm(model.embed(sorted(train.glob("*/*"))[:2]).vectors - exact) < 0.03 * np.linalg.norm(exact)


def test_offline_the_error_says_how_to_go_on(train, tmp_path, monkeypatch, refusal):
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: (_ for _ in ()).throw(OSError("no route to host")))
    said = refusal("fit", train, "--train", train, "--out", tmp_path / "run")
    assert "huggingface.co" in said and "--weights random" in said and not (tmp_path / "run").exists()


def test_answers_line_up_with_a_list_or_it_is_refused(classifier, train, tmp_path):
    (tmp_path / "bad.png").touch()
    with pytest.raises(selftaught.UserError, match=r"bad\.png"):
        selftaught.load(classifier).predict([train / "down" / "001.png", tmp_path / "bad.png"])


def test_a_classifier_of_tiles_answers_for_tiles(run, tmp_path):
    scene = write_image(tmp_path / "scene", np.hstack([pattern(CLASSES[n % 2], n) for n in range(8)]))
    rows = [(f"scene.png#xywh={16 * n},0,16,16", CLASSES[n % 2]) for n in range(8)]
    selftaught.finetune(run, write_labels(tmp_path / "tiles.csv", rows), tmp_path / "run", steps=2, domain="upright")
    assert selftaught.load(tmp_path / "run").predict(scene).labels == [label for _, label in rows]
    assert selftaught.predict(tmp_path / "run", scene, tmp_path / "p.csv").images == 8


def test_with_real_weights_the_default_beats_its_frozen_baseline(tmp_path, monkeypatch):
    """Three labels for each handwritten digit, from scikit-learn's set."""
    from selftaught.commands.demo import write_digits

    try:
        timm.create_model(FOUNDATION, pretrained=True)
    except Exception as error:
        pytest.skip(f"needs the public weights of {FOUNDATION}: {error!r:.80}")
    monkeypatch.setattr("selftaught.training.foundation.LARGER", {})
    train, test = write_digits(tmp_path)
    for path in [*sorted(train.glob("*/*"))[::2], *(path for path in test.glob("*/*") if int(path.stem) % 16)]:
        path.unlink()
    done = selftaught.fit(
        train, train, tmp_path / "run", test=test, labels_per_class=3, size=56, minutes=30, domain="upright"
    )
    assert "adapted" in done.chosen and done.score > 0.8 and done.gain > 0.05
