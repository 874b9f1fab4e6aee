"""Stops, full disks, damaged files and models from elsewhere. benchmarks/kills.py sends real kills."""

import errno
import json
import math
import os
import re
import shutil
import signal
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from samples import method_for, same_weights, source_of, untrained, write_classes
from tensorboardX.record_writer import RecordWriter

import selftaught
from selftaught import UserError
from selftaught.commands.options import PretrainOptions
from selftaught.data import store
from selftaught.data.cache import stores
from selftaught.data.files import find_images
from selftaught.engine import Budget, Runtime, loop, plan, records
from selftaught.engine.step import Stepper
from selftaught.model import Model, save
from selftaught.model.painters import Enlarger
from selftaught.model.task_nets import Options, save_task_net
from selftaught.model.text import open_text_model, save_text_model
from selftaught.runs.folder import Run, open_run

CPU = torch.device("cpu")
QUICK = {"backbone": "tiny_0.25x", "size": 8, "steps": 4, "batch_size": 6, "device": "cpu"}
QUICK |= {"set": {"checkpoint_seconds": 0, "precision": "fp32"}}


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("few"), 12, side=8)


@pytest.fixture(scope="module")
def commands(few, held_out):
    return {
        "pretrain": lambda out: selftaught.pretrain(few, out, **QUICK),
        "fit": lambda out: selftaught.fit(few, few, out, **QUICK),
        "study": lambda out: selftaught.study("head-layer", few, few, held_out, out, vary=["head_layer=1"], **QUICK),
    }


@pytest.fixture(scope="module")
def straight(commands, tmp_path_factory):
    """What each command leaves when nothing disturbs it."""
    folder = tmp_path_factory.mktemp("straight")
    for name, command in commands.items():
        command(folder / name)
    return {name: left_in(folder / name) for name in commands}


def left_in(run):
    """Every file's name, all weights, and the result without its speeds."""
    files = [path for path in run.rglob("*") if path.is_file() and path.parent.name != "tensorboard"]
    weights = {path: load_file(path) if path.suffix == ".safetensors" else {} for path in files}
    result = json.dumps(json.loads((run / "run.json").read_text())["result"] | {"out": ""})
    return (
        {path.relative_to(run): {k: v.numpy().tobytes() for k, v in held.items()} for path, held in weights.items()},
        re.sub(r'"\w*second\w*": [\d.e-]+', "", result),
    )


def on_call(patch, owner, name, number, action):
    """Do `action` just before that call of the function, counted from 1."""
    function, calls = getattr(owner, name), []

    def watched(*args, **kwargs):
        calls.append(None)
        if len(calls) == number:
            action()
        return function(*args, **kwargs)

    patch.setattr(owner, name, watched)


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


def sigterm():
    signal.raise_signal(signal.SIGTERM)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip(path):
    """One bit near the end, where a text file has a digit, so that it can still be parsed."""
    content = bytearray(path.read_bytes())
    digits = [match.start() for match in re.finditer(rb"(?<=: )[2-9]|(?<=\.)[2-9]", content)]
    content[digits[-1] if ".json" in path.name else -9 if path.suffix != ".npz" else 200] ^= 1
    path.write_bytes(content)


@pytest.fixture(scope="module")
def halfway(commands, tmp_path_factory):
    out = tmp_path_factory.mktemp("halfway")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt, match="Saved at step 2 of 4"):
        on_call(patch, loop.Loop, "record", 2, sigterm)
        commands["pretrain"](out)
    return out


@pytest.fixture
def stopped(halfway, tmp_path):
    return shutil.copytree(halfway, tmp_path / "stopped")


class Killed(BaseException):
    pass


@pytest.mark.parametrize("name", ["pretrain", "fit", "study"])
def test_a_death_at_each_kind_of_rename(name, commands, straight, tmp_path, monkeypatch):
    disk, rename, died = tmp_path / "disk", Path.replace, set()
    monkeypatch.setenv("SELFTAUGHT_CACHE", str(disk / "cache"))

    def die_first(source, target):
        folder = target.parent.relative_to(disk).parts
        kind = len(folder), re.sub(r"^[0-9a-f]{12}|^.*\.npy", "", target.name), target.exists()
        if kind in died or (name != "pretrain" and folder[0] == "cache"):
            return rename(source, target)
        died.add(kind)
        shutil.copytree(disk, tmp_path / "as it was")  # a killed process cleans nothing up
        raise Killed

    monkeypatch.setattr(Path, "replace", die_first)
    while True:
        try:
            commands[name](disk / "run")
            break
        except Killed:
            shutil.rmtree(disk)
            (tmp_path / "as it was").rename(disk)
    assert len(died) >= 12 and not list(disk.rglob(".partial-*"))
    assert left_in(disk / "run") == straight[name]


@pytest.mark.parametrize(
    ("name", "owner", "function", "call", "said"),
    [
        ("pretrain", plan, "time_step", 1, "The same command carries on"),
        ("pretrain", Run, "write_report", 1, "The same command carries on"),
        ("fit", records.Records, "save", 5, "Saved at step 4 of 4"),  # the last of a stage
        ("study", loop.Loop, "record", 5, "Saved at step 1 of"),
    ],
)
def test_sigterm_saves_and_stops(name, owner, function, call, said, commands, straight, tmp_path, monkeypatch):
    before = signal.getsignal(signal.SIGTERM)
    on_call(monkeypatch, owner, function, call, lambda: (sigterm(), sigterm()))  # a launcher passes it on as well
    with pytest.raises(KeyboardInterrupt, match=said):
        commands[name](tmp_path)
    assert signal.getsignal(signal.SIGTERM) == before
    commands[name](tmp_path)
    assert left_in(tmp_path) == straight[name]


@pytest.mark.parametrize(("owner", "function", "call"), [(os, "fsync", 2), (RecordWriter, "write", 4)])
def test_a_full_disk_keeps_the_checkpoint(owner, function, call, commands, straight, stopped, monkeypatch):
    checkpoint = (stopped / records.CHECKPOINT).read_bytes()
    on_call(monkeypatch, owner, function, call + 2 * (owner is os), failing(OSError(errno.ENOSPC, "")))
    with pytest.raises(OSError, match=f"Cannot write {re.escape(str(stopped))}.*No space left.*Make room"):
        commands["pretrain"](stopped)
    assert (stopped / records.CHECKPOINT).read_bytes() == checkpoint and not list(stopped.glob(".partial-*"))
    commands["pretrain"](stopped)
    assert left_in(stopped) == straight["pretrain"]


def test_places_that_cannot_be_written(few, tmp_path, monkeypatch, refusal):
    (tmp_path / "file").touch()
    words = "pretrain", few, "--backbone=tiny", "--out"
    assert "Choose another --out" in refusal(*words, tmp_path / "file" / "run")
    monkeypatch.setenv("SELFTAUGHT_CACHE", str(tmp_path / "file"))
    assert "SELFTAUGHT_CACHE" in refusal(*words, tmp_path / "run")


@pytest.mark.parametrize("damage", [truncate, flip])
@pytest.mark.parametrize("file", [records.CHECKPOINT, "run.json", records.METRICS])
def test_a_run_recovers_from_a_damaged_file(file, damage, commands, straight, stopped, capsys):
    damage(stopped / file)
    commands["pretrain"](stopped)
    said = capsys.readouterr().err
    assert f"resuming at step {1 if file == records.CHECKPOINT else 2}" in said
    assert re.search(f"{file} (is|was) damaged", said)
    assert left_in(stopped) == straight["pretrain"]


@pytest.mark.parametrize("files", [(records.CHECKPOINT, records.PREVIOUS), ("run.json", ".run.json")])
def test_damage_past_repair_is_named(files, commands, stopped):
    for file in files:
        flip(stopped / file)
    with pytest.raises(UserError, match=f"{files[0]} is damaged.*Restore it"):
        commands["pretrain"](stopped)


def test_fit_scores_a_candidate_again_if_its_predictions_are_damaged(few, held_out, commands, tmp_path):
    first = commands["fit"](tmp_path)
    truncate(next(tmp_path.glob("candidates/*/start-fine-tuned.npy")))
    path = next(tmp_path.glob("candidates/*/pretrained-fine-tuned.npy"))
    np.save(path, 1 - np.load(path))
    (mine := path.parent / "start-fine-tuned-0" / "notes.txt").parent.mkdir()
    mine.write_text("precious")
    second = selftaught.fit(few, few, tmp_path, test=held_out, **QUICK)
    assert [row.accuracy for row in second.candidates] == [row.accuracy for row in first.candidates]
    assert mine.read_text() == "precious"


@pytest.mark.parametrize("damage", [truncate, flip])
def test_a_damaged_outcome_is_named_and_damaged_scores_are_made_again(damage, commands, straight, tmp_path):
    commands["study"](tmp_path)
    outcomes = list(tmp_path.glob("models/*/outcome.json"))
    for path in outcomes:
        path.with_name(records.CHECKPOINT).touch()  # as a kill just after the outcome leaves it
    for path in tmp_path.glob("scores/*.json"):
        damage(path)
    assert not any(cell.errors for cell in commands["study"](tmp_path).cells) and left_in(tmp_path) == straight["study"]
    for path in (*outcomes, *tmp_path.glob("scores/*.json")):
        damage(path)
    with pytest.raises(UserError, match=r"outcome\.json is damaged.*train this stage again"):
        commands["study"](tmp_path)


def test_running_out_of_memory_while_embedding(run, few, monkeypatch):
    monkeypatch.setattr(Model, "prepare", exhaust)
    with pytest.raises(UserError, match=r"out of memory.*Lower --size"):
        selftaught.load(run).embed(few)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SELFTAUGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("damage", [truncate, flip])
@pytest.mark.parametrize("file", ["images.bin", "index.npz", "pixels.json"])
def test_a_damaged_store_is_built_again(file, damage, few, cache):
    def opened():
        found = store.open_store(find_images(few), 8)
        return found.images.tobytes(), found.aspects.tolist(), found.digest, found.pixels

    expected, path = opened(), next(cache.rglob(file))
    time = path.stat().st_mtime_ns
    damage(path)
    os.utime(path, ns=(time, time))  # as a failing disk does it
    assert opened() == expected


def test_a_large_store_is_not_read_on_opening_yet_a_write_is_noticed(train, cache, monkeypatch):
    expected, hashed, real = store.open_store(find_images(train), 8).images.tobytes(), [], store._hash
    monkeypatch.setattr(store, "CHECKED_IMAGES", 2)
    monkeypatch.setattr(store, "_hash", lambda image: hashed.append(image) or real(image))
    store.open_store(find_images(train), 8)
    assert len(hashed) == 2 and expected[-192:] not in hashed
    flip(next(cache.rglob("images.bin")))
    os.utime(next(cache.rglob("images.bin")), (0, 0))  # the clock may not have moved
    assert store.open_store(find_images(train), 8).images.tobytes() == expected


def test_two_commands_build_one_store_once(few, cache, monkeypatch):
    found, builds, build = [], [], store._build
    other = threading.Thread(target=lambda: found.append(store.open_store(find_images(few), 8)))

    def slow_build(*arguments):
        builds.append(other.start())
        other.join(0.2)
        assert not selftaught.cache(clear=True).freed
        build(*arguments)

    monkeypatch.setattr(store, "_build", slow_build)
    first = store.open_store(find_images(few), 8)
    other.join()
    assert len(builds) == 1 and found[0].digest == first.digest


def test_what_a_killed_build_left_is_deleted_by_the_next(few, train, held_out, cache):
    for folder in (few, train):
        store.open_store(find_images(folder), 8)
    dead, live = (next(root.glob("*/images.bin")).with_name(".partial-images.bin") for root in stores())
    dead.touch(), live.touch()
    with FileLock(live.parents[1] / "lock"):
        store.open_store(find_images(held_out), 8)
    assert live.exists() and not dead.exists()


def test_clearing_the_cache_during_a_run(commands, straight, cache, tmp_path, monkeypatch):
    freed = []
    on_call(monkeypatch, loop.Loop, "record", 2, lambda: freed.append(selftaught.cache(clear=True).freed))
    commands["fit"](tmp_path / "run")
    assert freed[0] and left_in(tmp_path / "run") == straight["fit"]


def test_hidden_files_and_links_of_the_users_are_left_alone(run, tmp_path):
    (mine := tmp_path / ".lock").write_text("precious")
    with (
        pytest.raises(UserError, match="not a selftaught run"),
        open_run(tmp_path, PretrainOptions("images", tmp_path), {}),
    ):
        pass
    (tmp_path / ".partial-page.html").symlink_to(mine)
    selftaught.report(run, tmp_path / "page.html")
    assert mine.read_text() == "precious"


def test_an_export_replaces_only_its_own_unedited_files(tmp_path):
    def export(name):
        return selftaught.export("random:test_resnet", tmp_path / name, size=32)

    assert export("model.pt") == export("model.pt")
    (tmp_path / "model.safetensors").write_text("precious")  # its companions have the same names
    with pytest.raises(UserError, match=r"model\.safetensors exists"):
        export("model.safetensors")
    with (tmp_path / "load_model.py").open("a") as script:
        script.write("print('mine')\n")
    with pytest.raises(UserError, match=r"load_model\.py exists"):
        export("model.pt")


def train_moco(images, folder, steps=6):
    method = method_for("moco-v2", batch=4, backbone="tiny_0.25x")
    outcome = loop.train(method, source_of(images), folder, Budget(steps=steps), CPU, runtime=Runtime("fp32"))
    return method, outcome


@pytest.mark.parametrize("fault", ["images", "statistics"])
def test_one_step_that_is_not_finite_is_as_if_never_taken(fault, few, tmp_path, monkeypatch):
    inputs, forward = Stepper.inputs, Stepper.forward

    def poisoned(self, step, steps):
        if step == 3 and fault == "statistics":  # training never reads these, so the loss stays finite
            next(buffer for name, buffer in self.named_buffers() if "running_var" in name).fill_(math.inf)
        batch = inputs(self, step, steps)
        return batch | {"images": batch["images"] * math.nan} if step == 3 and fault == "images" else batch

    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "inputs", poisoned)
        method, outcome = train_moco(few, tmp_path / "poisoned")
    monkeypatch.setattr(
        Stepper,
        "forward",
        lambda self, step, steps: forward(self, step, steps) if step != 3 else torch.zeros(9)[: len(self.names)],
    )
    assert same_weights(method, train_moco(few, tmp_path / "skipped")[0]) and "1 of the steps" in outcome.warnings[0]


def test_ruined_weights_never_replace_the_checkpoint(few, tmp_path, refusal):
    settings = "--set=optimizer=sgd", "--set=lr=1e38", "--set=weight_decay=1e30", "--set=checkpoint_seconds=0"
    assert "not finite" in refusal("pretrain", few, "--backbone=tiny_0.25x", "--steps=9", *settings, "--out", tmp_path)
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / records.CHECKPOINT).values())


def exhaust(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("owner", "function", "fail", "advice"),
    [
        (Stepper, "encode", exhaust, "chunk_size=3"),  # while planning
        (loop.Loop, "advance", failing(torch.OutOfMemoryError("CUDA out of memory.")), "chunk_size=3"),
        (Model, "features", exhaust, "Lower --size"),
    ],
)
def test_running_out_of_memory_says_what_to_set(owner, function, fail, advice, few, tmp_path, monkeypatch):
    options = QUICK | {"batch_size": 12}
    with monkeypatch.context() as patch, pytest.raises(UserError, match=f"out of memory.*{advice}"):
        patch.setattr(owner, function, fail)
        selftaught.pretrain(few, tmp_path, **options)
    assert selftaught.pretrain(few, tmp_path, **options | {"set": {"chunk_size": 3}}).steps == 4


@pytest.fixture
def offline(monkeypatch):
    """Fails the test if anything is fetched, even where the error is caught."""
    tried = Counter()

    def refuse(*arguments, **_):
        tried[repr(arguments)] += 1
        raise ConnectionRefusedError

    for place in ("socket.getaddrinfo", "socket.socket.connect", "huggingface_hub.hf_hub_download"):
        monkeypatch.setattr(place, refuse)
    yield
    assert not tried


def edit(path, **changes):
    record = json.loads(path.read_text())
    path.write_text(
        json.dumps(
            record
            | {
                key: record[key] | new if isinstance(new, dict) and key in record else new
                for key, new in changes.items()
            }
        )
    )


@pytest.mark.parametrize("file", ["model.json", "task.json"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": {"name": "hf-hub:someone/model"}}, "is a place"),
        ({"architecture": {"name": "local-dir:."}}, "is a place"),
        ({"architecture": {"name": "resnet18.a1_in1k/../x"}}, "Unknown backbone"),
        ({"architecture": {"name": "net.py:build"}}, "Unknown backbone"),
        ({"architecture": {"name": "own"}}, "Name it again"),
        ({"architecture": {"checkpoint_path": "weights.pt"}}, "damaged"),
        ({"preprocessing": {"size": 50_000}}, "damaged"),
        ({"head": [{"width": -1}]}, "damaged"),
        ({"format": 4}, "has format 4; this release reads up to 3"),
    ],
)
def test_a_record_cannot_name_code_or_other_files(file, change, message, few, tmp_path, offline, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text("open('ran', 'w')")
    save(untrained("tiny_0.25x"), tmp_path)
    if file == "task.json":
        save_task_net(Enlarger(untrained("tiny_0.25x"), Options(16, factor=2)), tmp_path)
    edit(Path(file), **change)
    with pytest.raises(UserError, match=message):
        selftaught.predict(tmp_path, few, "pictures" if file == "task.json" else "found.csv")
    assert not Path("ran").exists()


def test_a_model_needs_whole_weights_but_no_run_record(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    truncate(copy / "run.json")
    assert same_weights(selftaught.load(copy), selftaught.load(run))
    flip(copy / "model.safetensors")
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        selftaught.load(copy)


def test_a_newer_run_is_refused_by_name(commands, stopped):
    edit(stopped / "run.json", format=3)
    with pytest.raises(UserError, match=r"run\.json has format 3"):
        commands["pretrain"](stopped)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("", None, "is missing"),  # "theirs/encoder" is also a name on the hub
        ("model.safetensors", None, "is missing"),
        ("config.json", {"attn_implementation": "someone/kernel"}, "sets attn_implementation"),
        ("config.json", {"text_config": {"_attn_implementation": "someone/kernel"}}, "sets _attn_implementation"),
        ("config.json", {"transformers_weights": "other.safetensors"}, "sets transformers_weights"),
        ("tokenizer_config.json", {"fast_tokenizer_files": ["../tokenizer.4.json"]}, "sets fast_tokenizer_files"),
        ("adapter_config.json", {"base_model_name_or_path": "someone/model"}, "adapter_config"),
        ("config.json", {"model_type": "theirs", "auto_map": {"AutoConfig": "net.Config"}}, "Could not load"),
        ("../model.json", {"text": {"name": None}}, "damaged"),
    ],
)
def test_a_text_encoder_cannot_lead_elsewhere(file, content, message, encoder, tmp_path, offline, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_text_model(open_text_model(f"text:{encoder}", "cpu"), Path("theirs"))
    edit(Path("theirs/encoder/config.json"), _attn_implementation_autoset=True, attn_implementation="eager")
    assert selftaught.load("theirs", device="cpu").width == 32  # public encoders bring such keys along
    path = Path("theirs/encoder", file)
    Path("theirs/encoder/net.py").write_text("open('ran', 'w')")
    if content is None:
        path.rename("gone")
    else:
        path.write_text(path.read_text() if path.exists() else "{}")
        edit(path, **content)
    with pytest.raises(UserError, match=message):
        selftaught.load("theirs", device="cpu")
    assert not Path("ran").exists()


@pytest.mark.parametrize("damage", [truncate, flip])
def test_damaged_weights_of_a_text_encoder_are_refused(damage, encoder, tmp_path):
    save_text_model(open_text_model(f"text:{encoder}", "cpu"), tmp_path)
    damage(tmp_path / "encoder" / "model.safetensors")
    with pytest.raises(UserError, match="have changed since they were written"):
        selftaught.load(tmp_path)
