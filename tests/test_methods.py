"""Every registered method gets these tests, on images, clips or text as it asks."""

import json
from functools import partial

import numpy as np
import onnxruntime
import pytest
import samples
import torch
from samples import assert_same_training, needs_gpu, same_weights, untrained, without_batch_norm

import selftaught
from selftaught.data.sentences import Sentences, read_text
from selftaught.engine import loop
from selftaught.engine.distributed import group
from selftaught.engine.distributed.stepper import SharedStepper
from selftaught.engine.step import Stepper
from selftaught.method import METHODS, Job
from selftaught.model.text import open_text_model
from selftaught.nets.backbones import MINI_VIT_SHAPE
from selftaught.nets.freezing import freeze
from selftaught.settings import override

PLAIN_SGD = {"optimizer": "sgd", "lr": 1e-3, "weight_decay": 0}
ON_PICTURES = [name for name, kind in METHODS.items() if kind.reads != "text"]
FIXED = [name for name, kind in METHODS.items() if kind.fixed_shapes]
# Stripes have no way up, and nothing in them tells a place or a colour.
ON_SUNSETS = ("mae", "rotation", "jigsaw", "relative-position", "colorization", "inpainting", "super-resolution")
# ONNX takes seconds, and sees only the backbone. The other methods must save the same network as one of these.
EXPORTED = ("multiview", "mae", "gan")
# These need more than 80 steps to lead by a wide margin.
STEPS = dict.fromkeys(("moco-v3", "swav", "barlow-twins", "gan", "synthetic"), 160)
STEPS |= {"byol": 240, "dino": 240, "ibot": 80, "dinov2": 60, "i-jepa": 160}
# A transformer is slow to tell stripes apart, so these learn tints, under views that keep them.
ON_TINTS = ("ibot", "dinov2")
HASTE = {"teacher_momentum": 0.85}
SETTINGS = dict.fromkeys(ON_TINTS, HASTE | {"grey": 0, "hue": 0, "solarise": 0})
SETTINGS |= {"i-jepa": HASTE | {"lr": 0.02}, "nnclr": {"lr": 1.2}}


def write_tints(folder, count, first=0):
    """Each class is a faint tint, which differences of brightness hide from an untrained network."""
    for number in range(first, first + count):
        rng = np.random.default_rng(number)
        colour = rng.uniform(0.4, 0.6) * (1 + 0.1 * np.eye(3)[number % 3])
        samples.write_image(folder / str(number % 3) / f"{number:03}", colour + rng.normal(0, 0.01, (16, 16, 3)))
    return folder


class Trial:
    """One method, with data and a small network that suit it."""

    def __init__(self, name, folder, request):
        self.name, self.kind, self.folder = name, METHODS[name], folder
        self.text = self.kind.reads == "text"
        self.backbone = str(request.getfixturevalue("encoder")) if self.text else samples.backbone_for(name)

    def data(self, count=60, first=0, bands=3):
        if self.text:
            return samples.write_sentences(self.folder / f"{first}.txt", count, first)
        write = samples.write_clips if self.kind.reads == "clips" else samples.write_classes
        return write(self.folder / f"images{first}", count, first, bands=bands)

    def pretrain(self, data, out, **options):
        options |= {"method": self.name, "backbone": self.backbone, "device": "cpu"}
        return selftaught.pretrain(data, self.folder / out, **options)

    def load(self, out):
        return selftaught.load(self.folder / out, device="cpu")

    def parts(self, data, device="cpu", batch=8, size=16, **settings):
        """A method and its source."""
        if not self.text:
            method = samples.method_for(self.name, batch, size, **settings)
            return method, method.source(samples.source_of(data, device))
        model = open_text_model(f"text:{self.backbone}", "cpu", predicts_tokens=self.kind.predicts_tokens)
        method = self.kind(model, override(self.kind.defaults(batch, 60), settings))
        return method, Sentences(read_text(data), model.tokenise, batch, torch.device(device))

    def stepper(self, data, device="cpu", precision="fp32", **settings):
        return Stepper(*self.parts(data, device, **settings), torch.device(device), 0, precision)


@pytest.fixture(params=METHODS)
def trial(request, tmp_path, monkeypatch):
    for key, value in {"depth": 2, "embed_dim": 64, "num_heads": 2}.items():  # an eighth of the transformer's work
        monkeypatch.setitem(MINI_VIT_SHAPE, key, value)
    return Trial(request.param, tmp_path, request)


@pytest.mark.parametrize(("bands", "count", "batch"), [(1, 10, None), (5, 17, 8)])
def test_trains_on_awkward_data(trial, bands, count, batch):
    data = trial.data(count, bands=bands)
    if trial.name == "colorization":
        with pytest.raises(selftaught.UserError, match="needs RGB"):
            trial.pretrain(data, "run")
        data, bands = trial.data(count, first=100), 3
    count -= count % 5 * (trial.kind.reads == "clips")  # they come in fives
    done, model = trial.pretrain(data, "run", steps=3, batch_size=batch), trial.load("run")
    assert (done.images, done.steps, done.warnings) == (count, 3, [])
    if trial.text:
        start = open_text_model(f"text:{trial.backbone}", "cpu")
        assert not np.allclose(model.embed("reda redb"), start.embed("reda redb"), atol=1e-5)
    else:
        start = untrained(trial.backbone, done.size, bands).backbone
        assert not torch.equal(list(model.backbone.parameters())[-3], list(start.parameters())[-3])
        assert np.isfinite(model.embed(data).vectors).all()


@pytest.mark.parametrize("name", ON_PICTURES)
def test_a_batch_is_never_more_than_the_images(name):
    job = Job(10, 16, samples.backbone_for(name), "random", 2**21, batch_size=256)
    assert METHODS[name].defaults(job).batch_size == 10


def assert_beats_its_baseline(done):
    """The baseline is the trivial answer to the method's own task, or else the untrained network."""
    if not done.task:
        least = 0.55 if done.method == "i-jepa" else 0.8  # its fixed positions start it near chance
        assert done.after["knn"] >= max(least, done.before["knn"] + 0.15)
        return
    assert done.task["held_out"] and "On held-out data" in done.verdict
    name = next(name for name in done.task if f"trivial_{name}" in done.task or f"{name}_before" in done.task)
    score, baseline = done.task[name], done.task.get(f"trivial_{name}", done.task.get(f"{name}_before"))
    lead = {"accuracy": 0.2, "agreement": 0.2, "psnr": 2.0}
    drop = {"error": 0.25, "distance": 0.03, "angle": 2.0, "loss": 0.1, "cosine": 0.3}
    assert score > baseline + lead[name] if name in lead else score < baseline - drop[name]


def test_learns_draws_no_warning_and_exports(trial):
    out = trial.folder / "run"
    if trial.name in ON_SUNSETS:
        data = samples.write_sunsets(trial.folder / "sunsets", 60)
        test = samples.write_sunsets(trial.folder / "other sunsets", 60, first=300)
    elif trial.name in ON_TINTS:
        data, test = write_tints(trial.folder / "tints", 60), write_tints(trial.folder / "other tints", 60, first=300)
    else:  # five frames make one clip, and a dozen clips are learned by heart
        data = trial.data(240 if trial.kind.reads == "clips" else 60)
        test = trial.data(60, first=300)
    options = {"set": {"lr": 3e-3}} if trial.text else {"domain": "upright", "set": SETTINGS.get(trial.name)}
    if not trial.kind.task:  # with one label a class, an untrained network gets about 60% right
        options["train"] = (write_tints if trial.name in ON_TINTS else samples.write_classes)(trial.folder / "few", 3)
    if trial.name == "simclr-v2":  # under LARS, its lead on so few images depends on the seed
        options["set"] = {"optimizer": "muon"}
    if trial.name == "synthetic":  # under the default critic, or at 16 px, it takes far longer to learn normals
        options |= {"size": 32, "set": {"optimizer": "muon", "adversarial": 0.1}}
    done = trial.pretrain(data, "run", test=test, steps=STEPS.get(trial.name, 80), batch_size=20, **options)
    losses = [json.loads(line).get("loss") for line in (out / "metrics.jsonl").read_text().splitlines()][1:]
    first, second, *_, last = (fifth.mean() for fifth in np.array_split(losses, 5))
    assert not done.warnings
    if trial.name == "gan":  # a duel's loss need not fall
        assert done.after["critic"] < 0.97 * 2 * np.log(2)
    else:
        assert last < max(first, second) - 0.03 * abs(first)
    assert_beats_its_baseline(done)

    if trial.text:
        selftaught.export(out, trial.folder / "plain")
        found = open_text_model(f"text:{trial.folder / 'plain'}", "cpu").embed("seaa seab")
        np.testing.assert_allclose(found, trial.load("run").embed("seaa seab"), atol=1e-6)
    elif trial.name in EXPORTED:
        (path,), x = selftaught.export(out, trial.folder / "model.onnx").files, torch.rand(2, 3, done.size, done.size)
        (found,) = onnxruntime.InferenceSession(path).run(None, {"images": x.numpy()})
        np.testing.assert_allclose(found, trial.load("run").features([x]), atol=1e-3, rtol=1e-3)
    else:
        saved, plain = trial.load("run"), untrained(trial.backbone, done.size)
        assert trial.backbone in map(samples.backbone_for, EXPORTED)
        assert saved.architecture == plain.architecture and not (saved.preprocessing.edges or saved.classes)


def test_resumes_exactly(trial, monkeypatch):
    pretrain, record = partial(trial.pretrain, trial.data(30), steps=7, batch_size=10), loop.Loop.record
    pretrain("straight")

    def die(self, row):
        record(self, row)
        if self.at.step == 5:
            raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(loop.Loop, "record", die)
        pretrain("stopped", set={"checkpoint_seconds": 0})
    pretrain("stopped")
    assert same_weights(trial.load("straight"), trial.load("stopped"))


@pytest.fixture(scope="module")
def two_processes():
    with group._started(2, "cpu") as pair:
        yield pair


def test_a_split_batch_gives_the_gradients_of_the_whole(trial, two_processes):
    def two_steps(processes, chunk):
        method, source = trial.parts(data, batch=9, **PLAIN_SGD)
        if processes == 1:
            stepper = Stepper(without_batch_norm(method), source, torch.device("cpu"), 0, "fp32")
        else:
            stepper = SharedStepper(two_processes, without_batch_norm(method), source, 0, "fp32")
        stepper.cut_into(chunk)
        return stepper, torch.stack([stepper(step, 2) for step in range(2)])

    data = trial.data(20)
    whole, expected = two_steps(1, 0)
    for way in ((1, 3), (2, 0), (2, 2)):
        split, figures = two_steps(*way)
        torch.testing.assert_close(figures, expected, rtol=1e-3, atol=1e-5)
        assert_same_training(split, whole)


def test_frozen_weights_and_lora_reach_other_processes(two_processes, train):
    def method():
        made = samples.method_for("simclr", 4, size=8, backbone="vit_mini_patch4", backbone_start=0.3, **PLAIN_SGD)
        freeze(made.model.backbone, last_blocks=1, rank=2)
        return without_batch_norm(made)

    alone = Stepper(method(), samples.source_of(train), torch.device("cpu"), 0, "fp32")
    shared = SharedStepper(two_processes, method(), samples.source_of(train), 0, "fp32")
    for step in range(2):
        torch.testing.assert_close(shared(step, 2), alone(step, 2), rtol=1e-3, atol=1e-5)
    assert_same_training(shared, alone)


@pytest.mark.parametrize("trial", FIXED, indirect=True)
def test_a_step_never_reads_from_the_device(trial):
    stepper = trial.stepper(trial.data(10), "meta")
    stepper.order = lambda epoch: np.arange(10)  # it is drawn on the host, once an epoch
    figures = stepper.take(0, 10)
    assert figures.device.type == "meta" and figures.shape == (len(stepper.names),)


@pytest.mark.parametrize("trial", ON_PICTURES, indirect=True)
def test_takes_the_defaults_optimiser_and_views(trial):
    stepper = trial.stepper(trial.data(10), batch=4, size=32, optimizer="muon", views=4, view_scale=0.5)
    assert stepper(0, 10).isfinite().all()


def test_mixed_precision_stays_near_fp32(trial):
    data = trial.data(10)
    full, *narrow = (trial.stepper(data, precision=kind, batch=4)(0, 10) for kind in ("fp32", "bf16", "fp16"))
    for mixed in narrow:
        assert mixed.dtype == torch.float32 and mixed.isfinite().all() and not torch.equal(mixed, full)
        torch.testing.assert_close(mixed[0], full[0], rtol=0.15, atol=0.02)


@needs_gpu
@pytest.mark.parametrize("trial", FIXED, indirect=True)
@pytest.mark.parametrize("compile", [False, True])
def test_a_cuda_graph_takes_the_same_steps(trial, compile):
    plain, replayed = (trial.stepper(trial.data(), "cuda", **PLAIN_SGD) for _ in range(2))
    replayed.speed_up(compile, graph=True)
    for step in range(4):
        torch.testing.assert_close(replayed(step, 4)[0], plain(step, 4)[0], rtol=0.05, atol=0.01)
