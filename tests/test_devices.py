"""What the caller's process has set, and what Apple's GPUs need."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from samples import method_for, same_weights, source_of
from torch import nn
from torch.torch_version import TorchVersion

import selftaught
from selftaught import devices
from selftaught.engine import Budget, Runtime, plan
from selftaught.engine.distributed import group
from selftaught.engine.step import Stepper
from selftaught.errors import require
from selftaught.launchers import Place
from selftaught.method import Job, Multiview
from selftaught.nets.pooling import average_to

CPU = torch.device("cpu")
pretrain = partial(selftaught.pretrain, backbone="tiny_0.25x", batch_size=8, steps=4, device="cpu")
# These switches cannot all be put back, so they are set in a process of their own.
TF32 = """
import torch
from selftaught.devices import tuned
b = torch.backends
new = b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul, b.mkldnn.conv

def state():
    values = [switch.fp32_precision for switch in new]
    for old in (lambda: b.cudnn.allow_tf32, lambda: b.cuda.matmul.allow_tf32, torch.get_float32_matmul_precision):
        try:
            values.append(old())
        except RuntimeError:
            values.append("mixed")
    return values

for line in (
    "pass",
    "b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'none'; assert b.cuda.matmul.fp32_precision == 'none'",
    "b.cuda.matmul.fp32_precision = 'tf32'",
    "b.cudnn.conv.fp32_precision = 'ieee'",
    "torch.set_float32_matmul_precision('medium')",
    "b.cudnn.allow_tf32 = False",
):
    exec(line)
    before = state()
    with tuned(torch.device("cpu")):
        assert state() == ["ieee"] * 5 + [False, False, "highest"], (line, state())
    assert state() == before, (line, before, state())
"""


def test_tf32_is_off_inside_and_as_it_was_after_whichever_switch_set_it():
    done = subprocess.run([sys.executable, "-c", TF32], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu")])
def test_training_ignores_the_callers_mode(context, train, tmp_path):
    def route(folder):
        pretrain(train, folder / "run", set={"precision": "fp32"})
        selftaught.finetune(folder / "run", train, folder / "tuned", steps=2, device="cpu", set={"precision": "fp32"})

    with context():
        route(tmp_path / "inside")
        assert not torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")
    route(tmp_path / "outside")
    assert same_weights(*(selftaught.load(tmp_path / name / "tuned") for name in ("inside", "outside")))


def test_runs_in_threads_end_as_they_do_alone(train, tmp_path):
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Dropout(0.5))

    def weights(seed, name):
        pretrain(train, tmp_path / f"{name}{seed}", backbone=net, seed=seed, steps=10)
        return selftaught.load(tmp_path / f"{name}{seed}", backbone=net)

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(partial(weights, name="thread"), (0, 1)))
    assert all(same_weights(model, weights(seed, "alone")) for seed, model in enumerate(together))


@pytest.mark.parametrize(("version", "chosen"), [("2.9.1", "cpu"), ("2.13.0", "cpu"), ("2.14.1", "mps")])
def test_apples_gpu_needs_a_pytorch_with_right_gradients(version, chosen, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    assert devices.pick_device(None).type == chosen
    assert ("Install 2.14" in capsys.readouterr().err) == (chosen == "cpu")
    if chosen == "cpu":
        with pytest.raises(selftaught.UserError, match="wrong gradients"):
            devices.pick_device("mps")


def test_apples_generator_is_seeded(monkeypatch):
    seeds = []
    monkeypatch.setattr(torch.mps, "manual_seed", seeds.append)
    devices.reseed(torch.device("mps"), 7)
    assert seeds == [7]


@pytest.mark.parametrize(("shape", "side"), [((7, 7), 4), ((3, 3), 4), ((8, 2), 4), ((37, 50), 16), ((8, 8), 4)])
def test_pooling_is_pytorchs_at_any_size(shape, side):
    x = torch.randn(2, 3, *shape, dtype=torch.float64, requires_grad=True)
    ours, theirs = average_to(x, side), F.adaptive_avg_pool2d(x, side)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (ours, theirs)))
    holes = (x > 1.5).float()
    assert torch.equal(average_to(holes, side) > 0, F.adaptive_max_pool2d(holes, side) > 0)


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_gpus_talk_by_gloo_without_nccl(has_nccl, backend, monkeypatch):
    backends = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda number: None)
    monkeypatch.setattr(group.dist, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(group.dist, "init_process_group", lambda backend, *_: backends.append(backend))
    monkeypatch.setattr(group.dist, "new_group", lambda **_: None)
    group.Group(Place(0, 2, 0), "cuda", "unused", 1)
    assert backends == [backend]


@pytest.mark.parametrize(("fails", "expected"), [(False, ["destroy"]), (True, ["abort", "destroy"])])
def test_under_torchrun_a_process_that_fails_does_not_wait_for_the_others(fails, expected, monkeypatch):
    calls, at_exit = [], []
    dist = Mock(DistError=group.dist.DistError, get_backend=lambda: "nccl")
    dist.group.WORLD.abort = lambda: calls.append("abort")
    dist.destroy_process_group = lambda: calls.append("destroy")
    monkeypatch.setattr(group, "dist", dist)
    monkeypatch.setattr(group, "launched", lambda: Place(0, 2, 0))
    monkeypatch.setattr(group, "_joined", group._joined.__wrapped__)
    monkeypatch.setattr(group, "atexit", Mock(register=lambda *call: at_exit.append(partial(*call))))
    monkeypatch.setenv("MASTER_PORT", "0")
    with suppress(selftaught.UserError), group.formed(None, "cpu"):
        require(not fails, "The leader refuses, while the workers wait for its orders.")
    for call in reversed(at_exit):
        call()
    assert calls == expected


@pytest.mark.parametrize(
    ("images", "processes", "batch"), [(1_280_000, 1, 128), (1_280_000, 8, 1024), (80_000, 8, 256), (25_000, 8, 128)]
)
def test_the_default_batch_grows_with_the_processes(images, processes, batch):
    job = Job(images, 224, "resnet18", "random", 2**23, processes=processes)
    assert Multiview.defaults(job).batch_size == batch


@pytest.mark.parametrize(
    ("shared", "asked", "compiled"), [(False, None, True), (True, None, False), (True, True, True)]
)
def test_shared_norms_are_compiled_only_on_request(shared, asked, compiled, train, monkeypatch):
    monkeypatch.setattr(plan, "COMPILE_BEYOND", {"cpu": 0})
    monkeypatch.setattr(plan, "can_compile", lambda stepper: True)
    monkeypatch.setattr(plan, "speed_up", lambda *_: False)
    stepper = Stepper(method_for("simclr"), source_of(train), CPU, 0, "fp32")
    stepper.shares_norm = shared
    assert plan.make_plan(stepper, Budget(steps=2), Runtime(compile=asked), None).compile == compiled
