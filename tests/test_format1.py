"""Run folders that release 0.1.0 wrote, and what it made of them."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import selftaught

KEPT = Path(__file__).parent / "format1"
OPTIONS = {"backbone": "network.py:make", "steps": 6, "device": "cpu", "set": {"hidden_width": 8, "output_width": 4}}


@pytest.fixture
def expected(tmp_path, monkeypatch):
    with tarfile.open(KEPT / "runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    shutil.copy(KEPT / "network.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def test_a_classifier_predicts_as_it_did(expected):
    found = selftaught.load("classifier", device="cpu").predict("images")
    np.testing.assert_allclose(found.probabilities, expected["classifier"], atol=1e-4)


def test_a_finished_run_is_still_finished_and_reports(expected, capsys):
    assert selftaught.fit("images", "images", "fit", **OPTIONS).labels == 12
    assert "is finished" in capsys.readouterr().err
    assert len(selftaught.report(["fit", "classifier"]).verdicts) == 2


@pytest.mark.parametrize("method", ["multiview", "simclr"])
def test_an_unfinished_run_ends_where_it_would_have(method, expected, capsys):
    selftaught.pretrain("images", method, method=method, **OPTIONS | {"set": OPTIONS["set"] | {"precision": "fp32"}})
    assert "resuming at step 3" in capsys.readouterr().err
    found = selftaught.load(method, backbone=OPTIONS["backbone"], device="cpu").embed("images")
    np.testing.assert_allclose(found.vectors, expected[method], atol=1e-3)
