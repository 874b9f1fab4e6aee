"""Every registered method gets these tests."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from samples import needs_gpu, same_weights, untrained, write_classes

import selftaught
from selftaught.data.batches import Images
from selftaught.data.files import find_images
from selftaught.data.store import open_store
from selftaught.engine import loop
from selftaught.engine.step import Stepper
from selftaught.method import METHODS, Job

pytestmark = pytest.mark.parametrize("name", METHODS)


@pytest.mark.parametrize(("bands", "count", "batch"), [(1, 10, 256), (3, 65, 32), (5, 10, None)])
def test_trains_on_awkward_data(name, bands, count, batch, tmp_path):
    images = write_classes(tmp_path / "images", count, bands=bands)
    done = selftaught.pretrain(images, tmp_path / "run", method=name, backbone="tiny", steps=3, batch_size=batch)
    model = selftaught.load(tmp_path / "run", device="cpu")
    assert (done.images, done.steps, done.warnings) == (count, 3, [])
    assert not torch.equal(next(model.parameters()), next(untrained(channels=bands).parameters()))
    assert np.isfinite(model.embed(images).vectors).all()


def test_learns_and_draws_no_warning(name, train, held_out, tmp_path):
    options = {"method": name, "backbone": "tiny", "steps": 150, "batch_size": 20, "domain": "upright"}
    done = selftaught.pretrain(train, tmp_path, train=train, test=held_out, **options)
    losses = [json.loads(line).get("loss") for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert np.mean(losses[-3:]) < 0.95 * losses[1]
    assert not done.warnings and done.after["knn"] > 0.9


def test_resumes_exactly(name, train, tmp_path, monkeypatch):
    options = {"method": name, "backbone": "tiny", "steps": 8, "batch_size": 20, "device": "cpu"}
    selftaught.pretrain(train, tmp_path / "straight", **options)
    record = loop.Loop.record

    def die(self, row):
        record(self, row)
        if self.at.step == 5:
            raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(loop.Loop, "record", die)
        selftaught.pretrain(train, tmp_path / "stopped", set={"checkpoint_seconds": 0}, **options)
    selftaught.pretrain(train, tmp_path / "stopped", set={"checkpoint_seconds": 0}, **options)
    assert same_weights(selftaught.load(tmp_path / "straight"), selftaught.load(tmp_path / "stopped"))


def stepper_on(device, name, train, optimizer="muon", precision="fp32"):
    settings = METHODS[name].defaults(Job(60, 224, "tiny", "random", 2**21, batch_size=8))
    settings = replace(settings, optim=settings.optim.switched_to(optimizer))
    torch.manual_seed(0)
    source = Images(open_store(find_images(train), 16), torch.device(device))
    return Stepper(METHODS[name](untrained(), settings), source, torch.device(device), 0, precision)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "lars", "muon"])
def test_a_step_never_reads_from_the_device(name, optimizer, train):
    figures = stepper_on("meta", name, train, optimizer)(0, 10)
    assert figures.device.type == "meta" and figures.shape == (2,)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_stays_near_fp32(name, precision, train):
    full, mixed = (stepper_on("cpu", name, train, precision=kind)(0, 10) for kind in ("fp32", precision))
    assert mixed.dtype == torch.float32 and not torch.equal(mixed, full)
    torch.testing.assert_close(mixed, full, rtol=0.15, atol=0)


@needs_gpu
@pytest.mark.parametrize("compile", [False, True])
def test_a_cuda_graph_takes_the_same_steps(name, compile, train):
    plain, replayed = (stepper_on("cuda", name, train, "lars") for _ in range(2))
    replayed.speed_up(compile, graph=True)
    for step in range(4):
        torch.testing.assert_close(replayed(step, 4), plain(step, 4), rtol=0.05, atol=0)
