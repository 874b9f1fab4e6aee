import json
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from samples import pattern, read_rows, same_weights, untrained, write_classes, write_image, write_labels, write_scenes

import selftaught
from selftaught.data.batches import Images, Mixed
from selftaught.data.files import find_images
from selftaught.data.labels.classes import read_labels
from selftaught.data.store import open_store
from selftaught.engine.step import Stepper
from selftaught.method import Distill, Finetune, Job
from selftaught.method.supervised.finetune import blocks
from selftaught.tasks.labelled import draw_labels
from selftaught.tasks.safeguard import Safeguard


def result_of(run):
    return json.loads((run / "run.json").read_text())["result"]


def test_a_new_process_gives_the_same_accuracy(run, train, tmp_path):
    noisy = write_classes(tmp_path / "test", 30, first=300)
    for number in range(4):  # wrongly labelled, so that the accuracy is not simply 1
        write_image(noisy / "down" / f"x{number}", pattern("across", 900 + number))
    done = selftaught.finetune(run, train, tmp_path / "run", test=noisy, steps=5)
    words = [sys.executable, "-m", "selftaught", "predict", tmp_path / "run", noisy, "--out", tmp_path / "p.csv"]
    subprocess.run(words, check=True, capture_output=True)
    rows = read_rows(tmp_path / "p.csv")
    assert list(rows[0]) == ["path", "label", "confidence", *(f"p_{name}" for name in done.classes)]
    assert all(1 / 3 <= float(r["confidence"]) <= 1 for r in rows)
    assert np.mean([row["path"].startswith(row["label"]) for row in rows]) == done.accuracy == 30 / 34
    assert done.recall == {"across": 1, "down": 10 / 14, "spots": 1}
    assert done.balanced_accuracy == pytest.approx((2 + 10 / 14) / 3)


def test_label_draws_are_seeded_and_balanced(train):
    labels = read_labels(train)
    first, again, other = (labels.take(draw_labels(labels, 4, None, seed)) for seed in (1, 1, 2))
    assert list(first.files) == list(again.files) != list(other.files)
    assert np.bincount(first.targets).tolist() == [4, 4, 4]
    assert np.bincount(labels.take(draw_labels(labels, None, 0.1, 0)).targets).tolist() == [2, 2, 2]


def test_rare_classes_are_seen_as_often_as_common_ones(train):
    labels = np.array([0] * 57 + [1] * 2 + [2])
    source = Images(open_store(find_images(train), 16), torch.device("cpu"), labels=labels)
    assert Counter(labels[source.order(np.random.default_rng(0))].tolist()) == {0: 20, 1: 20, 2: 20}


@pytest.mark.parametrize(("layer", "width"), [(0, 256), (1, 512), (2, 128)])
def test_from_any_layer_of_the_head(layer, width, run, train, held_out, tmp_path):
    done = selftaught.finetune(run, train, tmp_path, test=held_out, steps=3, set={"head_layer": layer, "lr": 0})
    tuned, source = selftaught.load(tmp_path), selftaught.load(run)
    assert tuned.classifier.in_features == width and tuned.classes == ("across", "down", "spots")
    assert all(same_weights(kept[0], block[0]) for kept, block in zip(tuned.head, source.head, strict=False))
    assert done.accuracy > 0.9


def test_earlier_layers_move_less(run, train, tmp_path, monkeypatch):
    monkeypatch.setattr(Safeguard, "objection", lambda *_: "")  # so bold a step does harm
    settings = {"optimizer": "adamw", "lr": 0.01, "weight_decay": 0, "layer_decay": 0.5}
    selftaught.finetune(run, train, tmp_path, steps=1, set=settings)
    layers = zip(selftaught.load(tmp_path).backbone[:4], selftaught.load(run).backbone, strict=False)
    moved = [(after[0].weight - before[0].weight).abs().max().item() for after, before in layers]
    assert moved == pytest.approx([0.00125, 0.0025, 0.005, 0.01], rel=0.05)  # Adam's first step is its rate


def test_blocks_of_timm_models():
    assert len(blocks(untrained("resnet18").backbone)) == 9
    assert len(blocks(untrained("test_vit", 32).backbone)) == 8


def test_a_class_of_one_and_a_class_missing_from_the_test_set(run, tmp_path):
    train = write_classes(tmp_path / "train", 10, names=("a", "b"))
    write_image(train / "c" / "only", pattern("spots", 0))
    test = write_classes(tmp_path / "test", 6, first=100, names=("a", "b"))
    done = selftaught.finetune(run, train, tmp_path / "run", test=test, steps=5)
    assert done.classes == ["a", "b", "c"] and done.recall == {"a": 1, "b": 1}
    assert selftaught.load(tmp_path / "run").predict(train / "c").labels == ["c"]


def test_awkward_names_come_back_as_typed(run, tmp_path):
    names = ["=1+1", "<b>x</b>", "'@007"]
    files = [
        write_image(tmp_path / f"+{n}, é", pattern(kind, n)) for n, kind in enumerate(["across", "down", "spots"] * 3)
    ]
    labels = write_labels(
        tmp_path / "labels.csv", [(file.name, names[n % 3].replace("'", "''")) for n, file in enumerate(files)]
    )
    selftaught.finetune(run, labels, tmp_path / "run", steps=2)
    selftaught.predict(tmp_path / "run", tmp_path, tmp_path / "p.csv")
    assert not any(cell[0] in "=+-@" for row in read_rows(tmp_path / "p.csv") for cell in row.values())
    back = read_labels(tmp_path / "p.csv")
    assert list(back.files) == [file.name for file in files]
    assert [back.classes[target] for target in back.targets] == names * 3


def test_the_domain_travels_with_the_model(run, train, tmp_path):
    selftaught.finetune(run, train, tmp_path / "tuned", steps=1)
    selftaught.distill(tmp_path / "tuned", train, tmp_path / "student", backbone="tiny", steps=1)
    for name in ("tuned", "student"):
        assert json.loads((tmp_path / name / "run.json").read_text())["chosen"]["settings"]["flip"] == 0


def test_test_images_and_their_groups_are_not_learned_from(run, train, tmp_path):
    files = sorted(train.glob("*/*"), key=lambda path: path.stem)  # absolute paths
    rows = [(path, path.parent.name, "slide" if number < 9 else "") for number, path in enumerate(files)]
    header = ("path", "label", "group")
    learned, scored = (
        write_labels(tmp_path / "a.csv", rows, header),
        write_labels(tmp_path / "b.csv", rows[6:15], header),
    )
    assert selftaught.finetune(run, learned, tmp_path / "run", test=scored, steps=1).labels == 45
    assert selftaught.evaluate(run, learned, scored).train_images == 45


def test_a_model_is_not_scored_on_labels_that_it_learned(classifier, train, held_out, tmp_path, refusal):
    selftaught.distill(classifier, held_out, tmp_path / "student", backbone="tiny", steps=1)
    assert "all these test images" in refusal("evaluate", tmp_path / "student", "--train", held_out, "--test", train)
    partly = write_classes(tmp_path / "partly", 9, first=56)  # four of them are among its labels
    assert selftaught.evaluate(classifier, held_out, partly).test_images == 5


def test_corrected_predictions_are_not_replaced(classifier, held_out, tmp_path, command, refusal):
    out = tmp_path / "p.csv"
    for _ in range(2):
        command("predict", classifier, held_out, "--out", out)
    out.write_bytes(out.read_bytes().replace(b",down,", b",spots,", 1))
    assert "exists" in refusal("predict", classifier, held_out, "--out", out)


def test_refusals(run, classifier, train, held_out, tmp_path, refusal):
    tune = ("finetune", run, "--train", train, "--out", tmp_path / "run")
    assert "only 2 layers" in refusal(*tune, "--set", "head_layer=3")
    assert "only one of" in refusal(*tune, "--labels-per-class", 1, "--label-fraction", 0.5)
    assert "are the same" in refusal(*tune, "--test", train)
    assert "no classes" in refusal("predict", run, train, "--out", tmp_path / "p.csv")
    assert "teacher with classes" in refusal("distill", run, train, "--test", held_out, "--out", tmp_path / "run")
    again = ("finetune", run, "--steps", 20, "--domain", "upright", "--out", classifier)
    assert "other labels" in refusal(*again, "--train", held_out)


@pytest.mark.parametrize("mixed", [False, True])
def test_a_student_learns_the_teachers_classes(mixed, classifier, train, held_out, tmp_path):
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 5), torch.nn.BatchNorm2d(16), torch.nn.ReLU())
    options = {"backbone": net, "steps": 80, "batch_size": 20, "size": 12, "domain": "upright"}
    done = selftaught.distill(classifier, train, tmp_path, test=held_out, train=train if mixed else None, **options)
    assert done.accuracy > 0.85 and done.teacher_accuracy == result_of(classifier)["accuracy"]
    assert done.parameters < done.teacher_parameters / 100
    assert selftaught.load(tmp_path, backbone=net).classes == ("across", "down", "spots")


@pytest.mark.parametrize("start", ["random", "pretrained"])
def test_a_student_learns_the_teachers_features(start, run, train, held_out, tmp_path):
    weights = run if start == "pretrained" else "random"
    selftaught.distill(
        run, train, tmp_path, backbone="tiny", weights=weights, steps=40, batch_size=20, domain="upright"
    )
    student, target = selftaught.load(tmp_path), torch.from_numpy(selftaught.load(run).embed(held_out).vectors)
    guess = torch.from_numpy(student.apply_to(held_out, student.logits, 256).vectors)
    assert torch.cosine_similarity(guess, target - target.mean(0)).mean() > 0.7 and not student.classes


@pytest.mark.parametrize("kind", [Finetune, Distill])
def test_a_step_never_reads_from_the_device(kind, train):
    meta, store, teacher = torch.device("meta"), open_store(find_images(train), 16), untrained(size=24)
    teacher.set_classes("abc")
    model, settings = untrained(), kind.defaults(Job(60, 16, "tiny", "trained", 2**21))
    model.set_classes("abc")
    labelled = Images(store, meta, labels=np.arange(60) % 3)
    method = Finetune(model, settings) if kind is Finetune else Distill(model, settings, teacher)
    source = labelled if kind is Finetune else Mixed(Images(store, meta), labelled)
    assert Stepper(method, source, meta, 0, "fp32")(0, 10).device == meta


@pytest.mark.parametrize(("task", "labels"), [("segment", ""), ("detect", "boxes.json")])
def test_nor_on_masks_or_boxes_that_it_learned(task, labels, run, tmp_path):
    first, other = (write_scenes(tmp_path / str(start), 4, start) / labels for start in (0, 100))
    selftaught.finetune(run, first, tmp_path / "run", task=task, steps=1)
    with pytest.raises(selftaught.UserError, match="all these test images"):
        selftaught.finetune(tmp_path / "run", other, tmp_path / "again", test=first, task=task, steps=1)
