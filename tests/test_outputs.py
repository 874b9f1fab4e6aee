"""A command replaces its own unedited output, and nothing else."""

import itertools
import re
from pathlib import Path

import onnx
import pytest
from samples import write_classes

import selftaught
from selftaught import UserError


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grey")
    selftaught.finetune("random:tiny", write_classes(folder / "images", 6), folder / "run", steps=1)
    return folder / "run"


@pytest.fixture
def writers(model):
    images = model.parent / "images"
    return {
        "embed": lambda out: selftaught.embed(model, images, out),
        "predict": lambda out: selftaught.predict(model, images, out),
        "search": lambda out: selftaught.search(model, images, out=out),
        "suggest": lambda out: selftaught.suggest(model, images, out, count=2),
        "labels": lambda out: selftaught.suggest(model, images, out, count=2, train=images),
    }


def assert_kept(path, write):
    before = path.read_bytes()
    with pytest.raises(UserError, match="own unedited output"):
        write(path)
    assert path.read_bytes() == before


def test_no_command_replaces_anothers_table(writers, tmp_path):
    for name, write in [*writers.items()] * 2:
        write(tmp_path / f"{name}.csv")
    for first, second in itertools.permutations(writers, 2):
        if (first, second) != ("suggest", "labels"):
            assert_kept(tmp_path / f"{first}.csv", writers[second])


def test_without_a_cache_a_command_still_knows_its_own_output(writers, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SELFTAUGHT_CACHE", str(tmp_path / "file"))
    for _ in range(2):
        writers["predict"](tmp_path / "p.csv")
    assert_kept(tmp_path / "p.csv", writers["embed"])
    with (tmp_path / "p.csv").open("a") as file:
        file.write("mine.png,down,1\n")
    assert_kept(tmp_path / "p.csv", writers["predict"])


def test_an_edited_onnx_file_is_kept(model, tmp_path):
    selftaught.export(model, path := tmp_path / "m.onnx")
    edited = onnx.load(path)
    edited.metadata_props.add(key="threshold", value="0.8")
    onnx.save(edited, path)
    assert_kept(path, lambda out: selftaught.export(model, out))


def test_an_edited_report_is_kept(model, tmp_path):
    for _ in range(2):
        selftaught.report(model)
        selftaught.report(model, path := tmp_path / "page.html")
    path.write_bytes(path.read_bytes() + b"<p>My notes</p>")
    assert_kept(path, lambda out: selftaught.report(model, out))


def test_the_code_for_a_device_runs_a_model_of_grey_images(tmp_path, monkeypatch):
    guide = (Path(__file__).parents[1] / "docs/guides/small-model.md").read_text()
    monkeypatch.chdir(tmp_path)
    selftaught.pretrain(write_classes(Path("test"), 6, bands=1), "start", backbone="tiny", steps=1)
    selftaught.finetune("start", "test", "run", steps=1)
    selftaught.export("run", "student.onnx")
    exec(re.search("```python(.*?)```", guide, re.DOTALL)[1], names := {})
    expected = selftaught.load("run").predict(names["path"]).probabilities
    assert names["probabilities"] == pytest.approx(expected, abs=1e-4)
