"""The commands pass their flags and images to the reader of labels, and refuse data in place of a path."""

import shlex
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from samples import read_rows, write_labels

import selftaught
from selftaught import UserError
from selftaught.commands.options import COMMANDS, EvaluateOptions, FitOptions, ReportOptions
from selftaught.runs.request import Request, command_line


def test_every_command_that_reads_labels_has_the_flags():
    for options in COMMANDS:
        names = {option.name for option in options.declared()}
        assert (options.command() == "label" or bool(names & {"train", "test"})) == (
            names >= {"path_column", "label_column", "group_column", "images"}
        )


def test_commands_take_the_columns_and_find_the_images(train, tmp_path, command):
    rows = [(path.stem, path.parent.name, n // 2) for n, path in enumerate(sorted(train.glob("*/*")))]
    sheet = write_labels(tmp_path / "sheet.csv", rows, header=("shot", "kind", "roll"))
    flags = "--train", sheet, "--path-column", "shot", "--label-column", "kind", "--group-column", "roll"
    assert command("inspect", train, *flags)["classes"] == {"across": 20, "down": 20, "spots": 20}
    done = command("finetune", "random:tiny", *flags, "--images", train, "--steps", 1, "--out", tmp_path / "run")
    assert done["labels"] == 60
    selftaught.predict(tmp_path / "run", train, tmp_path / "out" / "p.csv")
    corrected = [(row["path"], row["path"].split("/")[0], 1) for row in read_rows(tmp_path / "out" / "p.csv")]
    write_labels(tmp_path / "out" / "p.csv", corrected, header=("path", "label", "confidence"))
    assert sum(selftaught.inspect(train, train=tmp_path / "out" / "p.csv").classes.values()) == 60


def test_arbitrary_labels_of_scenes_score_as_chance(tmp_path):
    rng, rows = np.random.default_rng(0), []
    (tmp_path / "images").mkdir()
    for scene in range(24):
        pixels = rng.integers(40, 216, 3) + rng.integers(-16, 16, (12, 12, 3))
        Image.fromarray(pixels.astype(np.uint8)).resize((96, 96)).save(tmp_path / "images" / f"{scene}.png")
        rows += [(f"{scene}.png#xywh={x},{y},32,32", "ab"[scene % 2]) for x in (0, 32, 64) for y in (0, 32, 64)]
    sheet = write_labels(tmp_path / "labels.csv", rows)
    done = selftaught.fit(tmp_path / "images", sheet, tmp_path / "run", tile=32, backbone="tiny", size=16, steps=2)
    assert done.accuracy < 0.75  # 24 tosses of a coin deviate by 0.1
    selftaught.suggest(tmp_path / "run" / "pretrained", tmp_path / "images", tmp_path / "more.csv", train=sheet)
    assert list(read_rows(tmp_path / "more.csv")[0]) == ["path", "label"]


@pytest.mark.parametrize("data", [["a.png"], {"a.png": "cat"}, pa.table({"path": ["a.png"]}), np.zeros((2, 8, 8))])
def test_data_in_place_of_a_path_is_refused_with_the_fix(data):
    with pytest.raises(UserError, match="model takes a path"):
        selftaught.predict(data, "images", "p.csv")
    with pytest.raises(UserError, match="against takes a path"):
        selftaught.evaluate("random:tiny", against=[data])
    with pytest.raises(UserError, match="path_column takes a text"):
        selftaught.inspect("images", path_column=data)


def test_lists_and_models_pass_where_they_belong():
    model = selftaught.load("random:tiny")
    assert EvaluateOptions(model, against=[model, "a", Path("b")]).model is model
    assert ReportOptions((Path("a"), "b")).runs == (Path("a"), "b")
    assert Request.read(FitOptions("a", "b", "c", bands=[1, 2], set={"lr": 0.1})).bands == (1, 2)


def test_one_setting_needs_no_list():
    options = FitOptions("a", "b", "c", set="lr=0.1", unlabelled="-1")
    assert Request.read(options).overrides == {"lr": "0.1"}
    assert "--set lr=0.1 " in command_line(options) and "-1" in shlex.split(command_line(options))
    with pytest.raises(UserError, match="set takes a dict or texts"):
        FitOptions("a", "b", "c", set=[("lr", 0.1)])


@pytest.mark.parametrize("given", [{"weights": "~/run"}, {"weights": Path("~/run")}, {"set": "weights=~/run"}])
def test_weights_may_start_at_home(given):
    assert Request.read(FitOptions("a", "b", "c", **given)).options.weights == str(Path.home() / "run")
