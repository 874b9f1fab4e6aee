import contextlib
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from samples import CLASSES, backbone_for, pattern, same_weights, write_classes, write_image, write_labels

import selftaught
from selftaught.data.batches import Mixed
from selftaught.engine import loop
from selftaught.evaluation.comparison import Estimate, balanced_mean, first_good
from selftaught.selection.ranking import Ranking
from selftaught.selection.verdict import on_gain
from selftaught.training import stage

QUICK = {"backbone": "tiny", "steps": 12, "batch_size": 20, "domain": "upright", "device": "cpu"}


@pytest.fixture
def stages(monkeypatch):
    """Each stage that trains, as (folder name, source)."""
    seen, train = [], stage.train

    def watched(method, source, folder, *rest):
        seen.append((folder.name, source))
        return train(method, source, folder, *rest)

    monkeypatch.setattr(stage, "train", watched)
    return seen


@pytest.fixture
def rankings(monkeypatch):
    """Each ranking of candidates that is completed."""
    seen, rank = [], Ranking.__init__
    monkeypatch.setattr(Ranking, "__init__", lambda self, *rest: (rank(self, *rest), seen.append(self))[0])
    return seen


def files_of(source):
    return {source.store.files.name(row) for row in source.rows}


def test_the_demo_gains_from_pretraining(tmp_path, command):
    done = command("demo", "--out", tmp_path)
    tested = {row["name"]: row["test_accuracy"] for row in done["candidates"]}
    assert done["accuracy"] == tested[done["chosen"]] and done["labels"] <= 30
    assert tested["pretrained, frozen"] > tested["starting weights, frozen"] + 0.05
    assert command("demo", "--out", tmp_path) == done


def test_nothing_leaks(tmp_path, stages, rankings):
    images, test = (
        write_classes(tmp_path / "images", 36, side=32),
        write_classes(tmp_path / "test", 9, first=300, side=32),
    )
    Image.open(test / "down" / "301.png").save(images / "down" / "resaved.jpg", quality=95, subsampling=0)
    shutil.copy(test / "spots" / "302.png", images / "spots" / "renamed.png")
    Image.open(images / "across" / "030.png").save(images / "across" / "twin.bmp")
    rows = [(path.relative_to(images), path.parent.name, path.stem) for path in sorted(images.glob("*/*"))]
    rows = [(path, label, f"slide {int(stem) // 4}" if stem < "024" else "") for path, label, stem in rows]
    labels = write_labels(images / "labels.csv", rows, ("path", "label", "group"))

    done = selftaught.fit(images, labels, tmp_path / "run", test=test, **QUICK)
    assert (done.kept_out, done.images, done.labels) == (2, 37, 37)
    fold = dict(zip(rankings[0].folds.data.labels.files, rankings[0].folds.numbers[0].tolist(), strict=True))
    assert fold["across/030.png"] == fold["across/twin.bmp"]
    assert all(len({fold[str(path)] for path, _, g in rows if g == group}) == 1 for *_, group in rows if group)
    assert len(stages) >= 10
    for name, source in stages:
        labelled = source.labelled if isinstance(source, Mixed) else source
        assert not files_of(getattr(source, "unlabelled", source)) & {"down/resaved.jpg", "spots/renamed.png"}
        if name != "pretrained":
            assert files_of(labelled) == {path for path, number in fold.items() if number != int(name[-1])}


def test_labels_of_pure_noise_score_as_chance(tmp_path):
    """A teacher or probe that had seen the held-out labels would score far higher."""
    rng = np.random.default_rng(0)
    for number in range(90):
        write_image(tmp_path / "images" / str(number % 3) / str(number), rng.random((16, 16, 3)))
    done = selftaught.fit(tmp_path / "images", tmp_path / "images", tmp_path / "run", **QUICK | {"steps": 60})
    assert all(row.accuracy < 0.6 for row in done.candidates) and done.measured_on == "folds"


def test_the_test_labels_choose_nothing(train, tmp_path):
    right = write_classes(tmp_path / "right", 9, first=300)
    wrong = write_classes(tmp_path / "wrong", 9, first=300, names=CLASSES[1:] + CLASSES[:1])
    first, second = (selftaught.fit(train, train, tmp_path / f"{t.name}-run", test=t, **QUICK) for t in (right, wrong))
    assert [row.accuracy for row in first.candidates] == [row.accuracy for row in second.candidates]
    assert same_weights(selftaught.load(first.out), selftaught.load(second.out)) and first.accuracy > second.accuracy


def test_new_labels_redo_only_what_uses_them(train, held_out, tmp_path, stages):
    first = selftaught.fit(train, train, tmp_path, labels_per_class=3, **QUICK)
    stages.clear()
    assert selftaught.fit(train, train, tmp_path, labels_per_class=3, **QUICK) == first
    assert selftaught.fit(train, train, tmp_path, labels_per_class=3, test=held_out, **QUICK).measured_on == "test"
    assert not stages
    assert selftaught.fit(train, train, tmp_path, labels_per_class=5, **QUICK).labels == 15
    assert stages and "pretrained" not in dict(stages)
    assert len(list((tmp_path / "candidates").iterdir())) == 1


def test_moving_a_file_to_another_class_keeps_the_pretraining(tmp_path, stages):
    images = write_classes(tmp_path / "images", 21)
    selftaught.fit(images, images, tmp_path / "run", **QUICK)
    (images / "across" / "000.png").rename(images / "spots" / "000.png")
    stages.clear()
    assert selftaught.fit(images, images, tmp_path / "run", **QUICK).recall["spots"] < 1
    assert stages and "pretrained" not in dict(stages)


def test_every_stage_resumes(train, tmp_path, monkeypatch, rankings):
    options = QUICK | {"labels_per_class": 6, "steps": 30, "set": {"checkpoint_seconds": 0}}
    straight = selftaught.fit(train, train, tmp_path / "straight", **options)
    record, died = loop.Loop.record, set()

    def die_once_in_each_stage(self, row):
        record(self, row)
        if self.at.step == min(2, self.plan.steps) and self.records.folder not in died:
            died.add(self.records.folder)
            raise MemoryError

    monkeypatch.setattr(loop.Loop, "record", die_once_in_each_stage)
    resumed = None
    while not resumed:
        with contextlib.suppress(MemoryError):
            resumed = selftaught.fit(train, train, tmp_path / "stopped", **options)
    assert len(died) >= 10 and resumed.candidates == straight.candidates
    for ours, theirs in zip(rankings[0].held_out.values(), rankings[-1].held_out.values(), strict=True):
        assert np.array_equal(ours[0].outputs, theirs[0].outputs)


def test_when_pretraining_loses_the_user_gets_the_winner(run, train, held_out, tmp_path):
    ruinous = {"lr": 0.5, "weight_decay": 2, "vector_lr": 0, "momentum": 0, "warmup": 0, "schedule": "constant"}
    with pytest.MonkeyPatch.context() as patch:  # with no gradient, that decay sets every weight to zero
        patch.setattr("selftaught.method.contrastive.multiview.multiview_nce", lambda z, _: 0 * z.sum())
        done = selftaught.fit(train, train, tmp_path, test=held_out, weights=run, set=ruinous, **QUICK)
    assert done.verdict.count("images lost") and done.chosen == "starting weights, frozen"
    assert same_weights(selftaught.load(tmp_path).backbone, selftaught.load(run).backbone) and done.accuracy > 0.9


def test_public_weights_also_compete_at_their_own_size(train, tmp_path, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **rest: create(name, **rest))
    done = selftaught.fit(train, train, tmp_path, backbone="test_resnet", size=32, steps=2, labels_per_class=3)
    assert [(row.name, row.size) for row in done.candidates[:2]] == [
        ("starting weights, frozen at native size", 160),
        ("starting weights, frozen", 32),
    ]


@pytest.mark.parametrize("others", [0, 5])
def test_one_label_in_a_class(others, train, tmp_path):
    labels = write_classes(tmp_path / "labels", 2 + 2 * others, names=CLASSES[:2])
    write_image(labels / "spots" / "only", pattern("spots", 0))
    done = selftaught.fit(train, labels, tmp_path / "run", **QUICK)
    assert "'spots'" in done.warnings[0]
    assert "cannot tell" in done.verdict and (done.accuracy is None) == (not others)
    assert selftaught.load(tmp_path / "run").predict(labels / "spots").labels == ["spots"]
    assert json.loads((tmp_path / "run" / "report.json").read_text())["verdict"] == done.verdict


def test_settings_for_each_stage(train, tmp_path, refusal):
    words = ("fit", train, "--train", train, "--out", tmp_path / "run", "--set")
    assert "Did you mean 'finetune'" in refusal(*words, "fine-tune.lr=1")
    assert "Did you mean 'label_weight'" in refusal(*words, "distill.label_wait=1")
    assert "use finetune" in refusal(*words, "finetune.head_layer=1")


def test_a_later_stage_can_be_changed_after_it_fails(train, tmp_path, stages, capsys):
    config, out = tmp_path / "c.toml", tmp_path / "run"
    selftaught.fit(train, train, out, labels_per_class=3, **QUICK)
    with pytest.raises(selftaught.UserError, match=r"finetune\.lr"):
        selftaught.fit(train, train, out, labels_per_class=3, set={"finetune.lr": 1e38}, **QUICK)
    assert selftaught.load(out).classes and "the model from before" in capsys.readouterr().err
    config.write_text("[finetune]\nlr = 0.01\nbatch_size = 64\n")
    assert selftaught.fit(train, train, out, labels_per_class=3, config=config, **QUICK).accuracy > 0.5
    assert [name for name, _ in stages].count("pretrained") == 1


def test_what_has_seen_the_answers_is_refused(classifier, train, tmp_path):
    with pytest.raises(selftaught.UserError, match="has learned from labels"):
        selftaught.fit(train, train, tmp_path / "run", weights=classifier, **QUICK)
    selftaught.fit(train, train, tmp_path / "run", labels_per_class=2, **QUICK)
    with pytest.raises(selftaught.UserError, match="has trained on 6 of these test images"):
        selftaught.fit(train, train, tmp_path / "run", test=write_classes(tmp_path / "seen", 6), **QUICK)


def test_error_bars_match_the_spread_of_repeats():
    rng, labels, units = np.random.default_rng(0), np.arange(200) % 4, np.arange(200) // 5
    hits = [(rng.random(40) < 0.7).repeat(5).astype(float) for _ in range(400)]  # a unit is right or wrong as one
    values, errors = zip(*(balanced_mean(hit, labels, units) for hit in hits), strict=True)
    assert np.mean(errors) == pytest.approx(np.std(values), rel=0.2)
    assert balanced_mean(np.array([1, 1, 1, 0.0]), np.array([0, 0, 0, 1]), np.arange(4)).value == pytest.approx(0.5)


def test_the_simpler_candidate_stays_unless_clearly_beaten():
    def right_on(start, stop):
        return torch.arange(100).ge(start).logical_and(torch.arange(100).lt(stop)).double().numpy()

    labels, units = np.zeros(100, int), np.arange(100)
    assert first_good([right_on(0, 80), right_on(5, 87)], labels, units) == 0
    assert first_good([right_on(0, 80), right_on(0, 90), right_on(0, 91)], labels, units) == 1


@pytest.mark.parametrize(
    ("gain", "words"),
    [(0.09, "gained 9.0 ± 4.0"), (-0.09, "lost 9.0 ± 4.0"), (0.07, "cannot tell"), (-0.07, "7.0 ± 4.0 points below")],
)
def test_the_verdict(gain, words):
    assert words in on_gain(Estimate(gain, 0.04), "the rest")


@pytest.mark.parametrize("method", ["dino", "mae", "deepcluster", "colorization"])
def test_fit_after_other_kinds_of_pretraining(method, train, tmp_path):
    done = selftaught.fit(
        train, train, tmp_path, method=method, backbone=backbone_for(method), steps=2, labels_per_class=3
    )
    assert len(done.candidates) == 6 and len(selftaught.load(tmp_path).predict(train).labels) == 60
    assert selftaught.predict(tmp_path, train, tmp_path / "found.csv").counts


def test_fit_fine_tunes_as_finetune_does(run, train, tmp_path, monkeypatch):
    seen, real = {}, stage.train

    def watched(method, source, folder, *rest):
        seen[folder.name] = replace(method.settings, batch_size=2)
        return real(method, source, folder, *rest)

    monkeypatch.setattr(stage, "train", watched)
    selftaught.fit(train, train, tmp_path / "fit", weights=run, labels_per_class=3, **QUICK)
    selftaught.finetune(run, train, tmp_path / "alone", steps=1)
    assert seen["start-fine-tuned-0"] == seen["pretrained-fine-tuned-0"] == seen["alone"]


def test_candidates_do_not_outlive_their_encoder(train, tmp_path, monkeypatch, stages):
    options = QUICK | {"labels_per_class": 3}
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr("selftaught.method.Distill.encode", lambda *_: (_ for _ in ()).throw(MemoryError))
        selftaught.fit(train, train, tmp_path, **options)
    (tmp_path / "pretrained" / "outcome.json").unlink()
    stages.clear()
    selftaught.fit(train, train, tmp_path, set={"chunk_size": 10}, **options)  # it ends with other weights
    assert "pretrained-fine-tuned-0" in dict(stages)


def test_the_candidates_of_mae_get_no_more_work_than_its_pretraining(train, tmp_path, capsys):
    selftaught.fit(train, train, tmp_path, method="mae", steps=40, batch_size=30, set={"finetune.batch_size": 2})
    steps = int(re.search(r"Pretrained, fine-tuned, fold 1 of 3: (\d+) steps", capsys.readouterr().err)[1])
    assert 7 * 2 * steps < 0.36 * 0.6 * 40 * 30  # seven fine-tunings get 0.36 of the work, and mae sees under 0.6
