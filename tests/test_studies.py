from functools import partial

import pytest
import torch
from samples import read_rows, same_weights, write_classes
from torchvision.transforms import InterpolationMode
from torchvision.transforms.autoaugment import _apply_op

import selftaught
from selftaught.engine import loop
from selftaught.experiments.declaration import Cell, Finding, names, read_study
from selftaught.experiments.findings import Result, judge
from selftaught.views import Dice, Views
from selftaught.views.autoaugment import OPERATIONS, operate

BY_BATCH = {"batch-size": ["batch_size=4,8"], "simsiam-batch": ["batch_size=4,8"], "negatives": ["negatives=4,8"]}
GRID = """
question = "<b>Mine</b>"
fixed = { method = "simclr", optimizer = "sgd" }
vary = { lr = [0.0, 0.05, 1e30] }

[[findings]]
says = "Learning helps."
of = { lr = 0.05 }
beats = { lr = 1e30 }
"""


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("few"), 12, side=8)


@pytest.fixture
def study(few, held_out, tmp_path):
    return partial(
        selftaught.study, images=few, train=few, test=held_out, out=tmp_path / "out", backbone="tiny_0.5x", size=8
    )


@pytest.mark.parametrize("name", names())
def test_every_study_runs(name, study, tmp_path):
    declared = read_study(name)
    done = study(name, steps=1, vary=BY_BATCH.get(name))
    assert (
        len(done.cells)
        == len(declared.varying(BY_BATCH.get(name)).cells())
        == len(read_rows(tmp_path / "out" / "results.csv"))
    )
    assert all(cell.seeds and {*declared.shows} <= cell.seeds[0].keys() for cell in done.cells)
    assert "not measured" not in [finding.verdict for finding in done.findings] or name in BY_BATCH
    page = (tmp_path / "out" / "report.html").read_text()
    assert {"bars": "card bars", "lines": "<polyline", "matrix": 'class="cell'}[declared.figure] in page
    curves = page.partition('id="curves"')[2].partition("</section>")[0]
    assert curves.count("<polyline") == len(declared.curves) * len(done.cells)


def test_own_grid_survives_a_failure_and_hands_over_its_winner(study, few, held_out, tmp_path, command, capsys):
    (tmp_path / "grid.toml").write_text(GRID)
    done = study(tmp_path / "grid.toml", steps=6, seeds=2)
    assert [len(cell.errors) for cell in done.cells] == [0, 0, 2] and done.cells[1].deviation is not None
    assert "3 cells x 2 seeds" in capsys.readouterr().err and done.findings[0].verdict == "not measured"
    assert done.best == max(done.cells[:2], key=lambda cell: cell.validation).options
    assert "<b>Mine" not in (tmp_path / "out" / "report.html").read_text()
    command("pretrain", few, "--config", tmp_path / "out" / "best.json", "--steps=6", "--out", tmp_path / "won")
    cells = [selftaught.load(path.parent) for path in tmp_path.glob("out/models/*/model.json")]
    assert sum(same_weights(selftaught.load(tmp_path / "won"), model) for model in cells) == 1


def test_a_study_resumes_shares_runs_and_takes_more_seeds(study, tmp_path, monkeypatch):
    straight = study("head-layer", steps=4, vary=["head_layer=0,1"], out=tmp_path / "straight")
    assert len(list(tmp_path.glob("straight/models/*"))) == 1 + 4  # one pretraining
    record, calls = loop.Loop.record, []

    def die(self, row):
        calls.append(record(self, row))
        if len(calls) == 6:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Loop, "record", die)
        study("head-layer", steps=4, vary=["head_layer=0,1"])
    resumed = study("head-layer", steps=4, vary={"head_layer": [0, 1]}, seeds=2, set={"checkpoint_seconds": 9})
    assert len(list(tmp_path.glob("out/models/*"))) == 2 * (1 + 4)
    for ours, theirs in zip(resumed.cells, straight.cells, strict=True):
        assert ours.seeds[0] == theirs.seeds[0]
        assert len(ours.seeds) == 2


def test_minutes_are_shared_out_and_equal_time_gives_quick_methods_more(study, monkeypatch):
    monkeypatch.setattr(
        "selftaught.experiments.budget.seconds_per_step", lambda method, *_: {"simclr": 2, "byol": 4}[method.name]
    )
    done = study("methods", minutes=1.2, vary=["length=1", "method=simclr,byol"])
    quick, slow = (cell.seeds[0]["epochs"] for cell in done.cells)
    assert 10 < quick <= 18 and quick == pytest.approx(2 * slow, abs=1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("temprature", "Did you mean 'temperature'"),
        ("temperature --set temperature=1", "--vary temperature="),
        ("temperature --vary hue=0.1,9", "hue must be"),
        ("temperature --vary colour=1,2", "Unknown setting"),
        ("temperature --vary steps=1,2", "Vary length"),
        ("methods --vary method=simcse", "methods on images"),
        ("model-size --backbone resnet9", "backbone's size"),
        ("loss --vary label_fraction=0.1,1", "give it labels"),
        ("negatives --vary batch_size=4,8", "already varies"),
        ("loss --vary size=8,16", "cannot vary size"),
        ("loss --seeds 0", "--seeds"),
    ],
)
def test_mistakes_are_refused_before_any_training(words, message, few, held_out, tmp_path, refusal):
    name, *rest = words.split()
    assert message in refusal(
        "study", name, few, "--train", few, "--test", held_out, "--out", tmp_path / "out", "--backbone=tiny", *rest
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("of = { lr", "of = { rate", "Unknown axis"),
        ("beats = { lr = 1e30 }", "", "needs one of"),
        ("fixed", "fix", "'fixed'"),
    ],
)
def test_a_grids_mistakes_are_found_on_reading(old, new, message, tmp_path):
    (tmp_path / "grid.toml").write_text(GRID.replace(old, new))
    with pytest.raises(selftaught.UserError, match=message):
        read_study(tmp_path / "grid.toml")


def test_studies_are_listed(command):
    assert [study["name"] for study in command("studies")["studies"]] == names() != []


@pytest.mark.parametrize(
    ("claim", "a", "b", "verdict"),
    [
        ({"beats": {"x": "b"}}, [0.6], [0.5], "agrees"),
        ({"beats": {"x": "b"}}, [0.5], [0.6], "disagrees"),
        ({"beats": {"x": "b"}}, [0.51], [0.5], "too close to tell"),
        ({"beats": {"x": "b"}}, [0.5, 0.7], [0.5, 0.5], "too close to tell"),
        ({"keeps_up_with": {"x": "b"}}, [0.5], [0.5], "agrees"),
        ({"keeps_up_with": {"x": "b"}}, [0.45], [0.5], "disagrees"),
        ({"best": True}, [0.45], [0.5], "disagrees"),
        ({"collapses": True}, [1, 1], [0], "agrees"),
        ({"collapses": True}, [1, 0], [0], "too close to tell"),
        ({"collapses": False}, [1], [0], "disagrees"),
    ],
)
def test_verdicts(claim, a, b, verdict):
    results = [
        Result(Cell({"x": x}, {"x": x}), [{"accuracy": v, "collapsed": v} for v in values])
        for x, values in (("a", a), ("b", b))
    ]
    assert judge(Finding("", {"x": "a"}, **claim), results, test_images=10_000).verdict == verdict


def test_one_view_can_be_the_image_itself():
    x = torch.rand(4, 3, 8, 8)
    (made,) = Views(area=(1, 1), flip=1, plain_first=True)(x, torch.full((4,), 1.5), Dice(torch.arange(4)), (8, 8))
    torch.testing.assert_close(made, torch.cat([x, x.flip(3)]))


@pytest.mark.parametrize(
    ("name", "magnitude"),
    [
        *[(name, 0.9) for name in ("Brightness", "Contrast", "Color", "Sharpness")],
        *[("Posterize", 4), ("Solarize", 0), ("AutoContrast", 0), ("Equalize", 0), ("Invert", 0)],
        *[("Rotate", 30), ("TranslateX", 45), ("TranslateY", 45)],
    ],
)
def test_autoaugments_operations_against_torchvision(name, magnitude):
    image = torch.randint(40, 200, (3, 99, 99), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    operations = torch.tensor([OPERATIONS.index(name), -1])
    changed, left = operate(image.expand(2, -1, -1, -1) / 255, operations, torch.ones(2), torch.ones(2))
    assert (changed - _apply_op(image, name, magnitude, InterpolationMode.NEAREST, None) / 255).abs().mean() < 0.015
    torch.testing.assert_close(left, image / 255)
