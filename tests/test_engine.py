import json
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from samples import method_for, same_weights, source_of, untrained, write_classes
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import selftaught
from selftaught import UserError
from selftaught.devices import mixed_precision
from selftaught.engine import Budget, Runtime, plan
from selftaught.engine import train as train_method
from selftaught.engine.records import CHECKPOINT, Records
from selftaught.engine.step import Stepper
from selftaught.method import Group, Job, Method, Multiview, Optim, Phase
from selftaught.method.siamese import byol
from selftaught.model.folder import write_tensors

CPU = torch.device("cpu")


class Numbers:
    """A source that is not images."""

    def __len__(self):
        return 64

    def order(self, rng):
        return rng.permutation(64)

    def batch(self, items):
        return {"x": 3 + torch.tensor(items)[:, None] / 640}


class Duel(Method):
    """A generator against a critic, with dropout and a queue: what the loop must carry beyond one loss."""

    def __init__(self, poisoned=()):
        super().__init__(untrained(), Multiview.defaults(Job(64, 16, "tiny", "random", 2**21, batch_size=16)))
        torch.manual_seed(0)
        self.maker, self.critic = nn.Linear(1, 1), nn.Sequential(nn.Linear(1, 16), nn.Dropout(0.1), nn.Linear(16, 1))
        self.register_buffer("queue", torch.zeros(100))
        self.poisoned = poisoned

    def views(self, batch, dice):
        poison = torch.nan if round(batch["schedule"][0].item() * 100) in self.poisoned else 1
        return [batch["x"], 0.1 * dice.normal(1) * poison]

    def phases(self):
        optim = Optim("adamw", 0.1, 0, momentum=0.5)
        return [
            Phase("loss", [Group(list(self.maker.parameters()))], optim, self.encode, self.loss),
            Phase("critic", [Group(list(self.critic.parameters()))], optim, self.encode, self.judge),
        ]

    def encode(self, views):
        return self.critic(views[0]), self.critic(self.maker(views[1]))

    def loss(self, outputs, batch, progress):
        return F.softplus(-outputs[1]).mean()

    def judge(self, outputs, batch, progress):
        return (F.softplus(-outputs[0]) + F.softplus(outputs[1])).mean()

    def commit(self, outputs, batch, progress):
        self.queue.copy_(torch.cat([self.queue[1:], 1 + progress[None] + 0 * outputs[1].mean()]))


def duel(folder, poisoned=(), **runtime):
    method = Duel(poisoned)
    return method, train_method(method, Numbers(), folder, Budget(steps=100), CPU, runtime=Runtime(**runtime))


def test_two_phases_and_a_queue(tmp_path):
    method, outcome = duel(tmp_path)
    assert method.maker.bias.item() == pytest.approx(3, abs=1)
    assert method.queue.tolist() == pytest.approx([1 + step / 100 for step in range(100)])
    assert {"loss", "critic"} <= outcome.history[-1].keys()


def test_a_step_that_is_not_finite_leaves_no_trace(tmp_path):
    method, outcome = duel(tmp_path / "a", poisoned=[41])
    assert method.queue[1:].tolist() == pytest.approx([1 + step / 100 for step in range(100) if step != 41])
    assert all(parameter.isfinite().all() for parameter in method.parameters())
    assert "not finite" in outcome.warnings[0]
    assert same_weights(method, duel(tmp_path / "b", poisoned=[41], checkpoint_seconds=0)[0])


def test_lasting_non_finite_steps_stop_the_run(tmp_path):
    with pytest.raises(UserError, match="checkpoint of step 50 is kept"):
        duel(tmp_path, poisoned=range(50, 100), checkpoint_seconds=0)


def test_a_stopped_run_ends_as_one_never_stopped(train, tmp_path, capsys):
    """One run is stopped by each signal in turn, a few rows of metrics apart."""
    options = {"backbone": "tiny_0.25x", "steps": 160, "batch_size": 8, "device": "cpu"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()] + ["--set=checkpoint_seconds=0"]
    words = [sys.executable, "-m", "selftaught", "pretrain", train, *flags, "--out", tmp_path / "stopped"]
    metrics = tmp_path / "stopped" / "metrics.jsonl"

    def rows():
        return metrics.read_text().splitlines() if metrics.exists() else []

    for stop in (signal.SIGINT, signal.SIGKILL, signal.SIGTERM):
        before = len(rows())
        with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
            while process.poll() is None and len(rows()) < before + 2:
                time.sleep(0.005)
            process.send_signal(stop)
            said = process.communicate()[1]
        assert (process.returncode, "Saved at step" in said) == ((-9, False) if stop == signal.SIGKILL else (130, True))
        assert ("resuming at step" in said) == bool(before)
    for out in ("stopped", "straight"):
        selftaught.pretrain(train, tmp_path / out, **options)
    assert "resuming at step" in capsys.readouterr().err
    assert same_weights(selftaught.load(tmp_path / "straight"), selftaught.load(tmp_path / "stopped"))
    steps = [json.loads(line)["step"] for line in rows()]
    assert steps == sorted(set(steps)) and steps[-1] == 160


def test_metrics_reach_tensorboard(run):
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([row["loss"] for row in rows[1:]])
    assert {"spread", "rank"} <= rows[0].keys() & rows[-1].keys()


class Squeezed(nn.Module):
    """Features that span `rank` directions around a constant."""

    def __init__(self, rank):
        super().__init__()
        self.linear, self.rank = nn.Linear(3, 32), rank

    def forward(self, x):
        return self.linear(x[:, :, 0, 0] * (torch.arange(3, device=x.device) < self.rank))


@pytest.mark.parametrize(("rank", "words"), [(0, "nearly the same vector"), (1, "about 2 dimensions")])
def test_collapse_draws_a_warning(rank, words, train, tmp_path):
    (warning,) = selftaught.pretrain(train, tmp_path, backbone=Squeezed(rank), steps=5).warnings
    assert words in warning and "--set lr" in warning


def test_a_stall_draws_a_warning(train, tmp_path):
    frozen = {"lr": 0, "vector_lr": 0}
    done = selftaught.pretrain(train, tmp_path, backbone="tiny", steps=60, batch_size=20, set=frozen)
    assert "stalled" in done.warnings[0]


def test_uniform_assignments_are_reported_as_chance(train, tmp_path):
    method = method_for("swav", 4, backbone="tiny_0.25x", prototypes=512, local_views=0, temperature=1e4)
    outcome = train_method(method, source_of(train), tmp_path, Budget(steps=50), CPU)
    assert "to 6.24, and chance is 6.24" in outcome.warnings[0]


@pytest.mark.parametrize("chunk_size", [0, 15])
def test_the_teachers_momentum_follows_the_whole_run(chunk_size, train, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(byol, "follow", lambda teacher, student, momentum: seen.append(float(momentum)))
    monkeypatch.setattr(plan, "time_step", lambda *_, **__: 0.1)
    method = method_for("byol", 30, backbone="tiny_0.25x", teacher_momentum=0.9)
    train_method(method, source_of(train), tmp_path, Budget(epochs=4), CPU, runtime=Runtime(chunk_size=chunk_size))
    assert len(seen) == 8 and seen[::4] == pytest.approx([0.9, 0.95]) and 0.99 < seen[-1] < 1


def test_two_processes_with_a_bad_file_and_scoring_count_each_image_once(held_out, tmp_path):
    images = write_classes(tmp_path / "images", 33)
    (images / "down" / "bad.png").write_text("broken")
    options = {"backbone": "tiny_0.25x", "batch_size": 11, "epochs": 1, "device": "cpu", "processes": 2}
    done = selftaught.pretrain(images, tmp_path / "run", train=images, test=held_out, **options)
    assert (done.images, done.steps, len(done.skipped)) == (33, 3, 1)
    assert 30 * done.after["knn"] == pytest.approx(round(30 * done.after["knn"]))


@pytest.mark.parametrize(
    ("budget", "steps"),
    [({"epochs": 2.5}, 10), ({"steps": 7}, 7), ({"minutes": 1}, 594), ({}, 400), ({"minutes": 1e-9}, 1)],
)
def test_a_budget_becomes_steps(budget, steps, monkeypatch):
    monkeypatch.setattr(plan, "time_step", lambda *_, **__: 0.1)
    monkeypatch.setattr(plan.time, "perf_counter", lambda: 0.0)
    stepper = Stepper(Duel(), Numbers(), CPU, 0, "fp32")
    made = plan.make_plan(stepper, replace(Budget(**budget), began=0.0), Runtime(), None)
    assert made.steps == pytest.approx(steps, rel=0.01) and not made.compile


def test_a_compiled_run_follows_the_plain_one(train, tmp_path, capsys, monkeypatch):
    """The views are traced in full, but only the network becomes C++, since their many kernels take over a minute."""
    if not plan.can_compile(Stepper(Duel(), Numbers(), CPU, 0, "fp32")):
        pytest.skip("needs a C++ compiler")
    compile, backends = torch.compile, ["aot_eager", "inductor"]
    monkeypatch.setattr(torch, "compile", lambda step, **options: compile(step, backend=backends.pop(0), **options))
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())
    plain, compiled = (
        selftaught.pretrain(train, tmp_path / str(on), backbone=net, steps=3, set={"compile": on, "optimizer": "lars"})
        for on in (False, True)
    )
    assert capsys.readouterr().err.count("Compiling the step") == 1 and not backends
    assert compiled.after["loss"] == pytest.approx(plain.after["loss"], rel=1e-2)


def test_attention_in_bf16_stays_near_fp32_and_leaves_no_switch_set():
    q, k, v = torch.randn(3, 2, 4, 50, 32, generator=torch.Generator().manual_seed(0))
    with mixed_precision(torch.device("cpu"), torch.bfloat16):
        narrow = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    exact = (q @ k.mT / 32**0.5).softmax(3) @ v
    assert narrow.dtype == torch.bfloat16 and (narrow - exact).norm() < 0.02 * exact.norm()
    assert torch.backends.cuda.flash_sdp_enabled() and not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()


def test_a_checkpoint_without_a_plan_is_refused_in_words(tmp_path):
    state = nn.Linear(1, 1)
    write_tensors(tmp_path / CHECKPOINT, state.state_dict(), {"position": '{"step": 3}'})
    with pytest.raises(selftaught.UserError, match="older release"):
        Records(tmp_path, state).restore()
