"""Several processes, and batches in chunks. Gradients are compared for every method in test_methods.py."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest
import torch
from samples import assert_same_training, method_for, same_weights, source_of, without_batch_norm
from torch import nn

import selftaught
from selftaught.engine import footprint, plan
from selftaught.engine.distributed import group
from selftaught.engine.distributed.stepper import shared_norm
from selftaught.engine.distributed.worker import run_distributed
from selftaught.engine.step import Stepper
from selftaught.method import Finetune, Job
from selftaught.method.optim import USUAL

CPU = torch.device("cpu")
RECIPE = ["--backbone=tiny", "--method=moco-v2", "--steps=120", "--batch-size=9", "--device=cpu", "--size=8", "--json"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start(words, **environment):
    variables = (
        os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)} | {k: str(v) for k, v in environment.items()}
    )
    return subprocess.Popen([sys.executable, *map(str, words)], env=variables, stdout=-1, stderr=-1, text=True)


def pretrain(train, out):
    return ["-m", "selftaught", "pretrain", train, *RECIPE, "--set=checkpoint_seconds=0.2", "--out", out]


def wait_for_steps(out, process):
    metrics = out / "metrics.jsonl"
    while not (metrics.exists() and metrics.read_text().count("\n") > 6):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


def test_two_nodes_survive_a_killed_process(train, tmp_path):
    def nodes():
        launcher = [
            "-m",
            "torch.distributed.run",
            "--nnodes=2",
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
        ]
        # Each has a disk of its own.
        return [
            start(
                [*launcher, f"--node-rank={n}", *pretrain(train, tmp_path / f"run{n}")],
                SELFTAUGHT_CACHE=tmp_path / f"cache{n}",
            )
            for n in range(2)
        ]

    first, second = nodes()
    wait_for_steps(tmp_path / "run0", first)
    psutil.Process(second.pid).children()[0].kill()
    assert "Another process of this run has stopped" in first.communicate(timeout=60)[1]
    second.communicate(timeout=60)
    assert first.returncode and second.returncode

    (out, said), (nothing, _) = (node.communicate(timeout=300) for node in nodes())
    assert json.loads(out)["steps"] == 120 and "resuming at step" in said and not nothing
    assert not (tmp_path / "run1").exists() and len(list(tmp_path.glob("cache*/**/images.bin"))) == 2


COUNT_THREADS = """
import atexit, pathlib, time
from selftaught.engine.distributed.worker import run_distributed

def count():
    time.sleep(1)  # a thread stays listed for a moment after it is joined
    print(sum("gloo" in name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")))

atexit.register(count)
run_distributed(lambda: "result", None, "cpu")
count()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's list of threads")
def test_no_thread_of_a_launched_group_outlives_python():
    """On a busy machine, one that did would now and then abort the process."""
    place = {"WORLD_SIZE": 2, "LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for process in [start(["-c", COUNT_THREADS], RANK=rank, **place) for rank in range(2)]:
        during, after = map(int, process.communicate(timeout=300)[0].split()[-2:])  # gloo may print first
        if not during:
            pytest.skip("this torch does not name gloo's threads")
        assert not after and not process.returncode


def test_a_run_resumes_on_fewer_processes(train, tmp_path):
    leader = start([*pretrain(train, tmp_path), "--processes=3"])
    wait_for_steps(tmp_path, leader)
    workers = psutil.Process(leader.pid).children()
    leader.send_signal(signal.SIGTERM)
    assert "Saved at step" in leader.communicate(timeout=60)[1]
    assert len(workers) == 2 and not any(worker.is_running() for worker in workers)
    out, said = start(pretrain(train, tmp_path)).communicate(timeout=300)
    assert json.loads(out)["steps"] == 120 and "resuming at step" in said


UNGUARDED = """
import os, signal, psutil
from selftaught.engine.distributed.worker import run_distributed

def state():
    return [signal.getsignal(kind) for kind in signal.Signals], os.environ.get("NCCL_SOCKET_IFNAME")

before = state()
print(run_distributed(lambda: len(psutil.Process().children()), 2, "cpu"))
assert state() == before and not psutil.Process().children()
"""


def test_a_script_needs_no_guard_and_is_left_as_it_was(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    script = start([tmp_path / "script.py"], TMPDIR=tmp_path)
    out, said = script.communicate(timeout=300)
    assert not script.returncode and out.split()[-1] == "1", said
    assert not [*tmp_path.glob("tmp*"), *tmp_path.glob("torchelastic*")]


def test_workers_end_by_themselves_after_success(monkeypatch):
    launchers, supervise = [], group._supervise
    monkeypatch.setattr(
        group, "_supervise", lambda workers, stop: (launchers.append(workers), supervise(workers, stop))
    )
    assert run_distributed(group.size, 2, "cpu") == 2
    assert not launchers[0].wait(0).is_failed() and not torch.distributed.is_initialized()


def test_a_killed_worker_stops_the_run_at_once(train, tmp_path):
    leader = start([*pretrain(train, tmp_path), "--processes=3"])
    wait_for_steps(tmp_path, leader)
    workers = psutil.Process(leader.pid).children()
    workers[0].kill()
    said = leader.communicate(timeout=20)[1]
    assert "Another process of this run has stopped" in said and "elastic" not in said and "Traceback" not in said
    assert leader.returncode and not any(worker.is_running() for worker in workers)


def test_a_worker_ends_with_a_leader_that_is_killed_before_they_meet(train, tmp_path):
    leader = start([*pretrain(train, tmp_path), "--processes=2"], TMPDIR=tmp_path)
    while not any("worker" in " ".join(child.cmdline()[1:]) for child in psutil.Process(leader.pid).children()):
        assert leader.poll() is None, leader.stderr.read()
        time.sleep(0.01)
    leader.kill()
    leader.communicate(timeout=60)  # the worker holds these pipes open for as long as it lives


def test_slurms_tasks_fit_together(train, tmp_path):
    words = [
        "-m",
        "selftaught",
        "fit",
        train,
        "--train",
        train,
        "--backbone=tiny",
        "--steps=2",
        "--device=cpu",
        "--json",
    ]
    job = {"SLURM_STEP_NUM_TASKS": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    tasks = [start([*words, "--out", tmp_path], SLURM_PROCID=n, SLURM_LOCALID=n, **job) for n in range(2)]
    (out, said), (nothing, _) = (task.communicate(timeout=300) for task in tasks)
    assert json.loads(out)["chosen"] and "in 2 processes" in said and not nothing
    assert [task.returncode for task in tasks] == [0, 0]


def test_batch_norm_is_shared_only_inside_a_step():
    net, x = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)).eval(), torch.rand(4, 2)
    with shared_norm(net, wanted=True):
        assert type(net[1]) is nn.SyncBatchNorm
        inside = net(x)
    assert type(net[1]) is nn.BatchNorm1d and torch.equal(net(x), inside)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_two_gpus_follow_one(train, tmp_path):
    options = {"backbone": "tiny", "steps": 3, "batch_size": 32, "set": {"precision": "fp32", "optimizer": "sgd"}}
    one, two = (selftaught.pretrain(train, tmp_path / str(n), processes=n, **options) for n in (1, 2))
    assert two.after["loss"] == pytest.approx(one.after["loss"], rel=1e-3)


def test_chunks_replay_dropout(train):
    def stepper():
        method = without_batch_norm(method_for("simclr", 8))
        method.model.backbone.append(nn.Dropout(0.5))
        return Stepper(method, source_of(train), CPU, 0, "fp32")

    chunked, masks = stepper(), []
    chunked.method.model.backbone.register_forward_hook(lambda *call: masks.append(call[2] == 0))
    chunked.cut_into(4)
    chunked(0, 1)
    assert torch.equal(torch.stack(masks[:2]), torch.stack(masks[2:])) and not torch.equal(*masks[:2])


def test_a_batch_that_does_not_fit_is_cut_into_chunks(train, tmp_path, monkeypatch, capsys):
    options = {"backbone": "tiny", "steps": 2, "batch_size": 60, "size": 32}
    chosen = []

    def affordable_chunk(stepper):
        chosen.append(footprint.affordable_chunk(stepper))
        return chosen[-1]

    with monkeypatch.context() as patch:
        patch.setattr(plan, "affordable_chunk", affordable_chunk)
        patch.setattr(footprint, "memory", lambda device: 20e6)
        selftaught.pretrain(train, tmp_path / "found", set={"precision": "fp32"}, **options)
    (chunk,) = chosen
    assert 2 < chunk < 60 and "The loss sees the whole batch, and batch norm" in capsys.readouterr().err
    selftaught.pretrain(train, tmp_path / "asked", set={"precision": "fp32", "chunk_size": chunk}, **options)
    assert same_weights(selftaught.load(tmp_path / "found"), selftaught.load(tmp_path / "asked"))


def test_fine_tuning_in_chunks(train):
    def stepper(chunk):
        model, source = without_batch_norm(method_for("simclr").model), source_of(train)
        model.set_classes("abc", torch.eye(3, 128))
        source.labels = source.rows % 3
        settings = Finetune.defaults(Job(60, 16, "tiny", "random", 2**21, 9))
        made = Stepper(Finetune(model, replace(settings, optim=USUAL["sgd"])), source, CPU, 0, "fp32")
        made.cut_into(chunk)
        made(0, 1)
        return made

    assert_same_training(stepper(3), stepper(0))
