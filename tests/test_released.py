"""Run folders that earlier releases wrote still open, predict the same and resume.

Each archive holds a release's runs, the images that they were made from, and what that release made of them.
"""

import json
import shutil
import tarfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import selftaught

RELEASED = Path(__file__).parent / "released"
OPTIONS = {"backbone": "tiny_0.25x", "steps": 6, "batch_size": 8, "device": "cpu"}
SETTINGS = {"hidden_width": 8, "output_width": 4, "precision": "fp32"}


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    def unpack(release):
        with tarfile.open(RELEASED / f"{release}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
        shutil.copy(RELEASED / "network.py", tmp_path)
        monkeypatch.chdir(tmp_path)
        return json.loads(Path("expected.json").read_text())

    return unpack


def holds(result, expected):
    """Whether the result has every value that the release gave. Later releases may add keys."""
    found = json.loads(json.dumps(asdict(result)))
    return cut_to(expected, found) == expected


def cut_to(expected, found):
    """`found`, without the keys that `expected` lacks, at any depth."""
    if isinstance(expected, dict):
        return {key: cut_to(value, found[key]) for key, value in expected.items()}
    if isinstance(expected, list) and len(expected) == len(found):
        return list(map(cut_to, expected, found))
    return found


def test_a_classifier_of_format_1_predicts_as_it_did(unpack):
    expected = unpack("0.1.0")
    found = selftaught.load("classifier", device="cpu").predict("images")
    np.testing.assert_allclose(found.probabilities, expected["classifier"], atol=1e-4)


def test_a_fit_of_format_1_is_still_finished_and_reports(unpack, capsys):
    unpack("0.1.0")
    options = {"backbone": "network.py:make", "steps": 6, "set": {"hidden_width": 8, "output_width": 4}}
    assert selftaught.fit("images", "images", "fit", device="cpu", **options).labels == 12
    assert "is finished" in capsys.readouterr().err
    assert len(selftaught.report(["fit", "classifier"]).verdicts) == 2


def test_a_fit_is_still_finished_and_predicts_as_it_did(unpack, capsys):
    expected = unpack("0.3.0")
    done = selftaught.fit("images", "images", "fit", test="test", labels_per_class=4, set=SETTINGS, **OPTIONS)
    assert holds(done, expected["fit"]) and "is finished" in capsys.readouterr().err
    found = selftaught.load("fit", device="cpu").predict("test")
    np.testing.assert_allclose(found.probabilities, expected["fit probabilities"], atol=1e-4)
    assert selftaught.report(["fit", "segmenter"]).verdicts[0] == done.verdict


def test_a_fit_takes_new_labels_and_keeps_its_pretraining(unpack, capsys):
    unpack("0.3.0")
    done = selftaught.fit("images", "images", "fit", test="test", labels_per_class=5, set=SETTINGS, **OPTIONS)
    assert done.labels == 15 and "Pretraining:" not in capsys.readouterr().err


@pytest.mark.parametrize("method", ["multiview", "instdisc"])
def test_a_stopped_pretraining_ends_where_it_would_have(method, unpack, capsys):
    expected = unpack("0.3.0")
    settings = {key: value for key, value in SETTINGS.items() if (method, key) != ("instdisc", "hidden_width")}
    selftaught.pretrain("images", method, method=method, set=settings, **OPTIONS)
    assert "resuming at step 3" in capsys.readouterr().err
    found = selftaught.load(method, device="cpu").embed("test")
    np.testing.assert_allclose(found.vectors, expected[method], atol=1e-3)


def test_a_segmenter_is_still_finished_and_draws_the_same_masks(unpack, capsys):
    expected = unpack("0.3.0")
    options = {"task": "segment", "test": "other-scenes", "steps": 30, "device": "cpu", "set": {"precision": "fp32"}}
    done = selftaught.finetune("fit/pretrained", "scenes", "segmenter", **options)
    assert holds(done, expected["segmenter"]) and "is finished" in capsys.readouterr().err
    assert selftaught.predict("segmenter", "other-scenes/images", "new", device="cpu").images == 2
    for path in Path("masks").glob("*.png"):
        assert np.mean(np.array(Image.open(path)) == np.array(Image.open(Path("new", path.name)))) > 0.999


def test_a_study_keeps_its_scores(unpack, capsys):
    expected = unpack("0.3.0")
    done = selftaught.study("symmetry", "images", "images", "test", "study", set=SETTINGS, **OPTIONS)
    assert holds(done, expected["study"]) and "Pretraining:" not in capsys.readouterr().err


@pytest.mark.parametrize("run", ["classes", "several", "numbers", "anomaly"])
def test_a_model_of_format_3_answers_as_it_did(run, unpack, stand_in):
    expected = unpack("0.4.0")[run]
    model = selftaught.load(run, device="cpu")
    found = model.predict("test").columns()
    for name, values in expected["columns"].items():
        assert found[name] == (pytest.approx(values, abs=1e-3) if isinstance(values[0], float) else values)
    assert selftaught.report(run).verdicts == [expected["verdict"]]


def test_a_closed_form_fit_is_still_finished(unpack, stand_in, capsys):
    expected = unpack("0.4.0")["classes"]
    options = {"test": "test", "recall": "down=0.5", "size": 28, "precision": "fp32", "device": "cpu"}
    assert selftaught.fit("images", "images", "classes", **options).verdict == expected["verdict"]
    assert "is finished" in capsys.readouterr().err
