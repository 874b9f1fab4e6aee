"""Thresholds, unfamiliar images, several labels, numbers and suspect labels: from `fit` to the exports."""

import json
import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from samples import pattern, read_rows, write_image, write_labels
from sklearn.metrics import average_precision_score, r2_score

import selftaught
from selftaught.data.labels.hints import Hints
from selftaught.tasks import linear_task

HEADER = ("path", "label", "across", "down", "grade")
OPTIONS = {
    "classify": {"recall": {"bad": 0.9}},
    "multilabel": {"label_column": ["across", "down"]},
    "regress": {"label_column": "grade"},
}
FLIPPED = (4, 5, 6)  # in the training sheet, every column of these is wrong


def row_of(number):
    """An image has either kind of stripes, both or neither. Its grade follows from them."""
    across, down = (bit != (number in FLIPPED) for bit in (number % 2, number // 2 % 2))
    return f"images/{number}.png", "bad" if across else "good", int(across), int(down), 2 * across + down


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stripes")
    for number in range(140):
        stripes = number % 2 * (pattern("across", number) - 0.5) + number // 2 % 2 * (pattern("down", number) - 0.5)
        tint = 0.2 * np.array([number % 2, 0, number // 2 % 2])  # which even an untrained network sees
        values = 0.4 + tint + 0.3 * stripes + np.random.default_rng(number).normal(0, 0.03, (16, 16, 3))
        write_image(folder / "images" / str(number), values.clip(0, 1))
    write_image(folder / "foreign", np.tile([0, 1.0, 0], (16, 16, 1)))
    write_labels(folder / "train.csv", map(row_of, range(80)), HEADER)
    write_labels(folder / "test.csv", map(row_of, range(100, 140)), HEADER)
    return folder


def quick_fit(data, out, task, train="train.csv", **options):
    options = {"size": 28, "domain": "upright", "device": "cpu", "minutes": 60} | OPTIONS[task] | options
    return selftaught.fit(data / "images", data / train, out, task=task, **options)


@pytest.fixture(scope="module")
def runs():
    return {}


@pytest.fixture
def fitted(data, runs, stand_in, monkeypatch):
    """Return the result of one task's `fit`, which runs once for all the tests."""
    monkeypatch.setattr("selftaught.training.foundation.native_size", lambda _: 28)

    def of(task):
        if task not in runs:
            runs[task] = quick_fit(data, data / task, task, test=data / "test.csv")
        return runs[task]

    return of


def predicted(done, data, command, tmp_path):
    """Return the columns that `predict` writes for the test images."""
    command("predict", done.out, data / "images", "--out", tmp_path / "p.csv")
    rows = {row["path"]: row for row in read_rows(tmp_path / "p.csv")}
    return {name: np.array([rows[f"{n}.png"][name] for n in range(100, 140)]) for name in rows["0.png"]}


def truth(column):
    return np.array([row_of(number)[HEADER.index(column)] for number in range(100, 140)])


def report_of(done):
    return json.loads(Path(done.out, "report.json").read_text())


def test_a_threshold_is_saved_and_its_cost_is_that_of_predicts_labels(fitted, data, command, tmp_path):
    done = fitted("classify")
    columns = predicted(done, data, command, tmp_path)
    assert list(columns) == ["path", "label", "confidence", "p_bad", "p_good", "unfamiliar"]
    called, bad = columns["label"] == "bad", truth("label") == "bad"
    assert done.threshold < 0.5 and np.array_equal(called, columns["p_bad"].astype(float) >= done.threshold)
    assert (done.recall["bad"], done.false_alarms) == (called[bad].mean(), called[~bad].mean())
    shown = report_of(done)["threshold"]
    assert [done.threshold, called[bad].mean(), done.false_alarms] in shown["curve"] and shown["recall"] >= 0.9
    assert "sure to catch 90%" in done.verdict
    mistakes = [row for row in read_rows(Path(done.out, "mistakes.csv")) if row["split"] == "test"]
    assert len(mistakes) == (called != bad).sum()


def test_several_labels(fitted, data, command, tmp_path):
    done = fitted("multilabel")
    columns = predicted(done, data, command, tmp_path)
    assert list(columns) == ["path", "p_across", "p_down", "unfamiliar"]
    expected = [average_precision_score(truth(name), columns[f"p_{name}"].astype(float)) for name in done.classes]
    assert done.score == pytest.approx(np.mean(expected)) and done.score > 0.9
    assert [row["average_precision"] for row in report_of(done)["per_label"]] == pytest.approx(expected)


def test_grades(fitted, data, command, tmp_path):
    done = fitted("regress")
    columns = predicted(done, data, command, tmp_path)
    assert list(columns) == ["path", "value", "low", "high", "unfamiliar"]
    value, low, high = (columns[name].astype(float) for name in ("value", "low", "high"))
    assert done.score == pytest.approx(r2_score(truth("grade"), value), abs=1e-4) and done.score > 0.6
    assert done.coverage == np.mean((low <= truth("grade")) & (truth("grade") <= high)) > 0.75
    assert (low.min(), high.max()) == (0, 3) and (high - low).mean() < 2
    assert len(report_of(done)["regression"]["points"]) == 40


@pytest.mark.parametrize("task", OPTIONS)
def test_wrong_labels_are_suspected_and_a_foreign_image_is_unfamiliar(task, fitted, data):
    done = fitted(task)
    suspects = [Path(done.out, row["path"]).resolve() for row in read_rows(Path(done.out, "suspect-labels.csv"))]
    assert len(suspects) == done.suspects and suspects[0].name == Path(report_of(done)["suspects"][0]["path"]).name
    assert {int(path.stem) for path in suspects[:3] if path.exists()} <= {*FLIPPED} and suspects[0].exists()
    found = selftaught.load(done.out).predict([data / "foreign.png", *(data / row_of(n)[0] for n in range(100, 140))])
    assert found.unfamiliar[0] and found.unfamiliar[1:].mean() < 0.1
    assert found.uncertainty.shape == (41,) and 0 <= found.uncertainty.min() <= found.uncertainty.max() <= 1


@pytest.mark.parametrize("task", OPTIONS)
def test_exports_give_predicts_answers(task, fitted, data, tmp_path):
    run = fitted(task).out
    model = selftaught.load(run, device="cpu")
    model.precision = "fp32"
    paths = [data / "foreign.png", *(data / row_of(number)[0] for number in range(100, 140))]
    expected = vars(model.predict(paths))

    assert "bf16" in selftaught.export(run, tmp_path / "timm").notes[0]
    script = runpy.run_path(str(tmp_path / "timm" / "load.py"))
    x = torch.stack(list(map(script["load_image"], paths)))
    with torch.no_grad():
        in_timm = script["load_model"]()(x)
    with pytest.raises(RuntimeError, match="Missing key"):
        timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True)
    session = onnxruntime.InferenceSession(selftaught.export(run, tmp_path / "model.onnx").files[0])
    names = [*in_timm, "unfamiliar"]
    in_onnx = dict(zip(names, session.run(names, {"images": (x * model.std + model.mean).numpy()}), strict=True))
    assert in_onnx.keys() == {name for name, value in expected.items() if isinstance(value, np.ndarray)}
    for name, found in (*in_timm.items(), *in_onnx.items()):
        np.testing.assert_allclose(np.float32(found), expected[name], atol=2e-3)


def test_int8_says_what_it_costs(fitted, data, tmp_path, command, refusal):
    import onnx

    done = fitted("regress")
    cost = command("export", done.out, "--out", tmp_path / "q.onnx", "--int8", "--test", data / "test.csv")["int8"]
    assert cost["fp32"] == pytest.approx(done.score, abs=0.05) and 0 < abs(cost["int8"] - cost["fp32"]) < 0.2
    assert cost["images"] == 40 and 0.9 < cost["cosine"] < 1
    assert [node.op_type for node in onnx.load(tmp_path / "q.onnx").graph.node].count("MatMulInteger") == 2 * 4
    assert "--format onnx" in refusal("export", done.out, "--out", tmp_path / "timm", "--int8")


def test_another_recall_is_fitted_again_and_an_edited_list_is_kept(fitted, data, tmp_path):
    first = quick_fit(data, tmp_path, "classify")
    assert quick_fit(data, tmp_path, "classify") == first
    (tmp_path / "suspect-labels.csv").write_text("my corrections")
    assert quick_fit(data, tmp_path, "classify", recall=None).threshold is None
    assert [path.read_text() for path in tmp_path.glob("suspect-labels-*.csv")] == ["my corrections"]
    with pytest.raises(selftaught.UserError, match="task was classify, now regress"):
        quick_fit(data, tmp_path, "regress")


def test_a_pretrained_network_learns_numbers_in_any_unit(data, tmp_path):
    rows = [(path, f"{1e6 - 2.5e4 * grade}") for path, *_, grade in map(row_of, range(8, 40))]
    write_labels(data / "large.csv", rows, ("path", "grade"))
    done = quick_fit(data, tmp_path / "run", "regress", "large.csv", backbone="tiny", steps=2, size=16, minutes=None)
    assert done.measured_on == "folds" and done.score > 0.5 and done.mean_absolute_error > 100


def test_a_blank_is_unknown(data):
    rows = [("images/0.png", 1, ""), ("images/1.png", "", "no"), ("images/2.png", "", ""), ("images/3.png", 0, 1)]
    sheet = write_labels(data / "blanks.csv", rows, ("path", "rust", "miner"))
    labels = linear_task("multilabel").read_labels(sheet, None, Hints())
    assert labels.classes == ("rust", "miner")
    np.testing.assert_array_equal(labels.values, [[1, np.nan], [np.nan, 0], [0, 1]])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--task regress", "row 2 has 'good' under label. --task regress needs numbers"),
        ("--task regress --label-column across --label-column down", "learns one column"),
        ("--task regress --label-column same", "same is 1 for every"),
        ("--task multilabel --label-column same", "same is 1 for every"),
        ("--task multilabel --label-column grade", "has '2' under grade"),
        ("--task multilabel --recall across=0.9", "--recall is for classes"),
        ("--recall bad=0.95", "needs at least 45 labels of bad that can be held out, and there are 20"),
        ("--recall bad=95", "above 0 and below 1"),
        ("--recall bat=0.5", "Did you mean 'bad'"),
    ],
)
def test_refusals_name_the_cause(words, message, data, tmp_path, refusal):
    sheet = write_labels(data / "refused.csv", [(*row_of(n), 1) for n in range(8, 48)], (*HEADER, "same"))
    assert message in refusal("fit", data / "images", "--train", sheet, "--out", tmp_path / "run", *words.split())
    assert not (tmp_path / "run").exists()
