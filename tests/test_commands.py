import inspect
import json
import pydoc
import re
import shutil
import subprocess
import sys

import pytest
import timm
import typer
from samples import pattern, write_classes, write_image
from typer.testing import CliRunner

import selftaught
from selftaught.cli import app
from selftaught.commands.options import PretrainOptions
from selftaught.engine.loop import Loop
from selftaught.method import METHODS
from selftaught.runs.folder import open_run

QUICK = ("--backbone", "tiny", "--steps", 2)


def loaded_by(code):
    done = subprocess.run(
        [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return set(done.stdout.split())


def test_help_and_decoding_do_not_import_torch():
    code = "import selftaught.data.store\nfrom selftaught.cli import app\napp(['fit', '-h'], standalone_mode=False)"
    assert "torch" not in loaded_by(code)


def test_training_imports_no_extra(train, tmp_path):
    code = f"import selftaught; selftaught.pretrain({str(train)!r}, {str(tmp_path)!r}, backbone='tiny', steps=1)"
    assert not loaded_by(code) & {"pydantic", "onnx", "onnxruntime", "pyarrow", "transformers", "av"}


@pytest.mark.parametrize("command", app.registered_commands, ids=lambda command: command.name)
def test_each_command_is_a_function_with_the_same_arguments(command):
    def defaults(function):
        parameters = inspect.signature(function).parameters.values()
        return {p.name: p.default for p in parameters if p.name not in ("as_json", "further")}

    assert defaults(command.callback) == defaults(getattr(selftaught, command.name))


def test_pythons_help_shows_arguments_types_and_what_they_are_for():
    shown = pydoc.render_doc(selftaught.fit, renderer=pydoc.plaintext)
    assert "minutes: float | None = None" in shown and "minutes: About how long" in shown


def test_help_lists_each_command_in_full_and_explains_every_flag():
    assert "..." not in CliRunner().invoke(app, ["--help"], terminal_width=78).stdout.partition("Commands:")[2]
    for command in typer.main.get_command(app).commands.values():
        assert all(parameter.help for parameter in command.params if not parameter.hidden), command.name


def test_pretrain_then_repeat_then_change(train, tmp_path, command, refusal):
    images, out = shutil.copytree(train, tmp_path / "images"), tmp_path / "run"
    (images / "bad.jpg").touch()
    first = command("pretrain", images, *QUICK, "--out", out)
    assert (first["images"], first["steps"], first["warnings"]) == (60, 2, []) and first["images_per_second"] > 0
    assert first["skipped"] == [{"path": "bad.jpg", "reason": "the file is empty"}]
    moved = images.rename(tmp_path / "moved")
    assert command("pretrain", moved, *QUICK, "--seed", 0, "--out", out) == first
    assert "lr was the default, now 0.1" in refusal("pretrain", moved, *QUICK, "--set", "lr=0.1", "--out", out)
    write_image(moved / "new", pattern("down", 999))
    assert "other images" in refusal("pretrain", moved, *QUICK, "--out", out)


def test_flags_win_over_set_which_wins_over_config(train, tmp_path, command):
    (tmp_path / "c.toml").write_text('backbone = "tiny"\nepochs = 9\nlr = 0.5\nviews = 3\narea = [0.2, 0.9]\n')
    words = ["--config", tmp_path / "c.toml", "--set", "lr=0.01", "--set", "batch-size=5", "--batch-size", 6]
    assert command("pretrain", train, *words, "--steps", 1, "--out", tmp_path / "run")["steps"] == 1
    chosen = json.loads((tmp_path / "run" / "run.json").read_text())["chosen"]["settings"]
    assert [chosen[key] for key in ("lr", "views", "area", "batch_size")] == [0.01, 3, [0.2, 0.9], 6]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--method simclear", "Did you mean 'simclr'"),
        ("--backbone resnet81", "Did you mean 'resnet"),
        ("--backbone resnet18.nope", "Did you mean 'resnet18."),
        ("--backbone gone.py:f", "does not exist"),
        ("--backbone vit_tiny_patch16_224 --weights random --size 30", "--size"),
        ("--weights public", "--weights random"),
        ("--weights pubic", "Did you mean 'public'"),
        ("--domain overheat", "Did you mean 'overhead'"),
        ("--device gpu", "Unknown device"),
        ("--device cuda:99", "no device"),
        ("--set temprature=1", "Did you mean 'temperature'"),
        ("--set optimizer=adam", "Did you mean 'adamw'"),
        ("--set lr", "KEY=VALUE"),
        ("--set lr=fast", "takes a number"),
        ("--set lr=nan", "lr must be"),
        ("--set flip=2", "from 0 to 1"),
        ("--set views=1", "views=2"),
        ("--set area=0.5", "2 numbers"),
        ("--config gone.toml", "does not exist"),
        ("--epochs 1", "only one of"),
        ("--steps 0", "above zero"),
        ("--batch-size 1", "at least 2"),
        ("--size 0", "--size must be"),
        ("--seed -1", "seed must be"),
        ("--method mae", "vision transformer"),
        ("--method gone.py:Mine", "does not exist"),
        ("--method simclr --set semi_hard=true", "loss=triplet"),
        ("--backbone resnet51_1x_sk", "depth must be"),
        ("--processes 0", "--processes must be"),
        ("--train x", "both --train and --test"),
    ],
)
def test_mistakes_get_one_message_and_leave_nothing(words, message, train, tmp_path, refusal):
    said = refusal("pretrain", train, *QUICK, "--out", tmp_path / "run", *words.split())
    assert message in said and said.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_folders_of_no_use(tmp_path, refusal):
    def said():
        return refusal("pretrain", tmp_path / "images", *QUICK, "--out", tmp_path / "run")

    assert "does not exist" in said()
    (tmp_path / "images").mkdir()
    assert "no images" in said()
    (tmp_path / "images" / "a.png").write_text("hello")
    assert "a.png: not an image" in said()
    write_image(tmp_path / "images" / "b", pattern("down", 0))
    assert "at least two" in said()


def test_nothing_of_the_users_is_overwritten(run, train, tmp_path, refusal):
    (tmp_path / "labels.csv").write_text("path,label\n")
    assert "not a selftaught run" in refusal("pretrain", train, *QUICK, "--out", tmp_path)
    assert "exists" in refusal("embed", run, train, "--out", tmp_path / "labels.csv")
    assert "is a file" in refusal("pretrain", train, *QUICK, "--out", tmp_path / "labels.csv")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["path,label\n"]


def test_two_commands_on_one_run(train, tmp_path, refusal):
    with open_run(tmp_path, PretrainOptions(train, tmp_path), {}):
        assert "Another command" in refusal("pretrain", train, *QUICK, "--out", tmp_path)


def test_evaluate_against_others(run, train, held_out, command, refusal):
    labels = ("--train", train, "--test", held_out)
    done = command("evaluate", run, *labels, "--against", "random:tiny", "random:resnet9")
    assert done["knn"] > 0.9 and done["linear"] > 0.9 and done["k"] == 10
    assert [(other["model"], other["size"]) for other in done["against"]] == [
        ("random:tiny", 16),
        ("random:resnet9", 16),
    ]
    assert "--size is for" in refusal("evaluate", run, *labels, "--size", 64)
    assert "no model in" in refusal("evaluate", train, *labels)


def test_random_public_and_own_weights_meet_the_same_draws_of_labels(run, train, held_out, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **rest: create(name, **rest))
    done = selftaught.evaluate("random:tiny", train, held_out, against=["public:test_resnet", run, "random:tiny"])
    assert [len(other.few_labels) for other in done.against] == [len(done.few_labels)] * 3
    assert done.few_labels == done.against[2].few_labels and done.few_labels[0].std > 0


def test_the_plan_and_the_result_say_what_was_chosen_and_what_changed(train, held_out, tmp_path):
    labels = ("--train", write_classes(tmp_path / "few", 15), "--test", held_out)
    words = ("pretrain", train, "--method", "moco-v2", *QUICK, *labels, "--out", tmp_path / "run")
    said = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert "negatives=60 " in said.stderr  # a queue no longer than the set
    for figure in ("feature spread", "effective rank", "kNN on a sample"):
        assert re.search(rf"{figure} +[\d.]+ +[\d.]+", said.stdout)  # before and after


def test_retrieval_on_classes_that_training_never_saw(run, train, tmp_path, command, refusal):
    new = write_classes(tmp_path / "new", 12, first=500, names=("p", "q"))
    alone, beside = (command("evaluate", run, "--test", new, *words) for words in ((), ("--train", train)))
    assert alone == beside and alone["knn"] is None and alone["recall_at"]["1"] > 0.9
    (new / "p").rename(new / "down")
    assert "'q'" in refusal("evaluate", run, "--test", new, "--train", train)
    assert "--test" in refusal("evaluate", run, "--train", train)


def test_results_as_text(run, train, held_out, tmp_path):
    def shown(*words):
        return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout

    assert "effective rank" in shown("pretrain", train, *QUICK, "--out", tmp_path / "run")
    assert "3 per class" in shown("evaluate", run, "--train", train, "--test", held_out)
    assert "60 vectors" in shown("embed", run, train, "--out", tmp_path / "e.npz")
    assert "* " in shown("fit", train, "--train", train, *QUICK, "--out", tmp_path / "fit")
    assert "recall" in shown(
        "finetune", run, "--train", train, "--test", held_out, "--steps=1", "--out", tmp_path / "f"
    )
    assert "teacher" in shown("distill", tmp_path / "f", train, *QUICK, "--out", tmp_path / "d")
    assert "60 predictions" in shown("predict", tmp_path / "d", train, "--out", tmp_path / "p.csv")
    assert "Chose 5 of 60" in shown("suggest", run, train, "-n", 5, "--out", tmp_path / "s.csv")
    assert "1.000" in shown("search", run, train, "--query", train / "down")
    assert "Found 0 sets" in shown("search", run, train)
    assert "report.html" in shown("report", tmp_path / "d")
    assert "temperature=0.25" in shown("methods")


def test_methods(command):
    assert [method["name"] for method in command("methods")["methods"]] == list(METHODS)


def test_common_slips_are_named(run, train, tmp_path, refusal):
    out = "--out", tmp_path / "e.npz"
    assert "the model comes first" in refusal("embed", train, run, *out)
    assert "resnet18 does not exist" in refusal("embed", "resnet18", train, *out)
    assert "mean 'lr'" in refusal("pretrain", train, "--set=learning_rate=1", "--out", tmp_path / "run")
    for split in ("Test", "Train"):
        shutil.copytree(train, tmp_path / "set" / split)
    message = refusal("finetune", run, "--train", tmp_path / "set", "--out", tmp_path / "run")
    assert "holds splits" in message and message.strip().endswith("Train.")


def test_a_finished_pretraining_never_passes_its_score_off_as_another_test_sets(
    train, held_out, tmp_path, command, refusal
):
    words = ("pretrain", train, "--method=mae", "--steps=2", "--out", tmp_path / "run")
    first = command(*words, "--test", held_out)
    assert "other test data" in refusal(*words, "--test", write_classes(tmp_path / "other", 9, first=600))
    assert command(*words, "--test", held_out) == command(*words) == first


def test_evaluate_is_as_fair_to_random_weights_as_pretrain(train, held_out, tmp_path):
    before = selftaught.pretrain(train, tmp_path, backbone="tiny", steps=1, train=train, test=held_out).before
    assert selftaught.evaluate("random:tiny", train, held_out).spread == pytest.approx(before["spread"], rel=0.1)


def test_a_stopped_run_refuses_its_images_in_another_order(tmp_path, monkeypatch, command, refusal):
    images = write_classes(tmp_path / "images", 12)
    words = ("pretrain", images, "--method=instdisc", *QUICK, "--out", tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(Loop, "record", lambda *_: (_ for _ in ()).throw(MemoryError))
        refusal(*words)
    moved = (images / "across" / "000.png").rename(images / "spots" / "zzz.png")
    assert "another order" in refusal(*words)
    moved.rename(images / "across" / "000.png")
    assert command(*words)["steps"] == 2
