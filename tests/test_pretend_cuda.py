"""Every method and command on a pretend GPU, which fails a test for what a real one would refuse."""

import gc
import weakref
from functools import partial

import numpy as np
import pytest
import samples
import torch
import torch.nn.functional as F
from pretend_cuda import pretending
from samples import method_for, same_weights, source_of, write_classes
from torch import nn

import selftaught
from selftaught import UserError, devices
from selftaught.data.batches import Images
from selftaught.engine import Budget, Runtime, loop, plan
from selftaught.engine.step import Stepper
from selftaught.method import METHODS, Multiview

GPU = torch.device("cuda")
FP32 = {"precision": "fp32"}
SMALL = {"backbone": "tiny_0.25x", "steps": 2, "batch_size": 4}


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    for module in (plan, loop):
        monkeypatch.setattr(module, "time_step", lambda *_, **__: 0.1)


@pytest.fixture
def cuda():
    with pretending() as cuda:
        yield cuda


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("few"), 12)


def stage(method, images, folder, device=GPU, **runtime):
    source = source_of(images, device)
    return loop.train(method, source, folder, Budget(steps=2), device, runtime=Runtime("fp32", **runtime))


def simclr():
    return method_for("simclr", 4, backbone="tiny_0.25x", hidden_width=16)


@pytest.mark.parametrize("name", METHODS)
def test_a_method_replays_the_steps_that_the_cpu_takes(name, few, tmp_path, request):
    kind = METHODS[name]
    data, backbone = few, kind.reads != "text" and (kind.default_backbone(16) or "tiny_0.25x")
    if kind.reads == "text":
        data, backbone = samples.write_sentences(tmp_path / "text.txt", 12), str(request.getfixturevalue("encoder"))
    elif kind.reads == "clips":
        data = samples.write_clips(tmp_path / "clips", 10)
    pretrain = partial(selftaught.pretrain, data, method=name, set=FP32, **SMALL | {"backbone": backbone})
    with pretending() as cuda:
        replayed = pretrain(tmp_path / "gpu")
    assert (cuda.captures, cuda.replays) == ((1, 2) if kind.fixed_shapes else (0, 0))
    assert replayed.after == pytest.approx(pretrain(tmp_path / "cpu", device="cpu").after, rel=1e-3)


def test_the_closed_form_route(cuda, stand_in, few, held_out, tmp_path):
    selftaught.fit(few, few, tmp_path / "fit", test=held_out, size=28)
    selftaught.predict(tmp_path / "fit", few, tmp_path / "labels.csv", heatmaps=tmp_path / "maps")
    selftaught.adapt(few, tmp_path / "adapted", size=28)
    selftaught.fit(few / "down", out=tmp_path / "anomaly", task="anomaly", size=28)
    assert selftaught.load(tmp_path / "anomaly").predict(few).scores.shape == (12,)
    assert selftaught.load(tmp_path / "fit").device.type == "cuda"


def test_fit_ends_each_of_its_graphs(cuda, few, held_out, tmp_path):
    selftaught.fit(few, few, tmp_path, test=held_out, **SMALL)
    assert cuda.captures > 3


def test_study(cuda, few, held_out, tmp_path):
    options = {"backbone": "tiny_0.25x", "steps": 1, "vary": ["head_layer=0,1"]}
    selftaught.study("head-layer", few, few, held_out, tmp_path, **options)
    assert cuda.captures > 1


def test_finetune_distill_and_predict(run, few, held_out, tmp_path, cuda):
    selftaught.finetune(run, few, tmp_path / "teacher", test=held_out, steps=1, batch_size=4)
    selftaught.distill(tmp_path / "teacher", few, tmp_path / "student", train=few, test=held_out, **SMALL)
    selftaught.predict(tmp_path / "student", few, tmp_path / "labels.csv")
    assert cuda.captures == 2 and len(samples.read_rows(tmp_path / "labels.csv")) == 12


@pytest.mark.parametrize(("task", "labels", "out"), [("segment", "", "masks"), ("detect", "boxes.json", "boxes.csv")])
def test_masks_and_boxes(task, labels, out, tmp_path, cuda):
    train, test = (samples.write_scenes(tmp_path / str(first), 4, first) for first in (0, 10))
    options = {"task": task, "test": test / labels, "size": 36, "steps": 1, "batch_size": 2}
    selftaught.finetune("random:vit_mini_patch4", train / labels, tmp_path / "run", **options)
    selftaught.predict(tmp_path / "run", test / "images", tmp_path / out)
    assert (tmp_path / out).exists()


@pytest.mark.parametrize("name", ["colorization", "inpainting", "super-resolution", "gan", "frame-order"])
def test_sizes_that_do_not_divide(name, tmp_path, cuda):
    images = samples.write_clips(tmp_path / "images", 5, side=50)
    options = SMALL | {"steps": 1, "batch_size": 2, "size": 42, "set": {"cuda_graph": False}}
    selftaught.pretrain(images, tmp_path / "run", method=name, **options)
    if name not in ("gan", "frame-order"):
        selftaught.predict(tmp_path / "run", images, tmp_path / "painted")


def test_commands_that_read_a_model(run, few, held_out, tmp_path, cuda):
    selftaught.embed(run, few, tmp_path / "gpu.npz", layer=2, size=20)
    selftaught.embed(run, few, tmp_path / "cpu.npz", layer=2, size=20, device="cpu")
    selftaught.evaluate(run, few, held_out, against=["random:tiny_0.25x"], layer="all")
    selftaught.search(run, few, query=held_out)
    selftaught.search(run, few, threshold=0.98)
    selftaught.suggest(run, few, tmp_path / "sheet.csv", count=3)
    with np.load(tmp_path / "gpu.npz") as gpu, np.load(tmp_path / "cpu.npz") as cpu:
        np.testing.assert_allclose(gpu["embeddings"], cpu["embeddings"], atol=1e-4)


def test_export_takes_a_model_from_the_gpu(tmp_path, cuda):
    model = samples.untrained("vit_mini_patch4").place(GPU)
    selftaught.export(model, tmp_path)
    assert model.device.type == "cuda" and (tmp_path / "model.safetensors").exists()


def test_chunks_and_a_second_gpu(cuda, few, tmp_path):
    stage(simclr(), few, tmp_path, torch.device("cuda:0"), chunk_size=2)
    assert cuda.captures == 0
    for number in range(2):
        (folder := tmp_path / str(number)).mkdir()
        stage(simclr(), few, folder, torch.device("cuda", number))
    assert cuda.replays == 4


class Reading(nn.Module):
    def forward(self, x):
        return x / x.abs().max().item()


@pytest.mark.parametrize("where", ["network", "commit"])
def test_a_step_that_waits_for_the_host_runs_without_a_graph(where, cuda, few, tmp_path, capsys):
    methods = {graph: simclr() for graph in (None, False)}
    for graph, method in methods.items():
        if where == "network":
            method.model.backbone.append(Reading())
        else:
            method.commit = lambda outputs, batch, progress: progress.item()
        (folder := tmp_path / str(graph)).mkdir()
        stage(method, few, folder, cuda_graph=graph)
    assert capsys.readouterr().err.count("runs without a CUDA graph") == 1
    assert cuda.captures == 0 and cuda.sync_mode == 0 and same_weights(*methods.values())


def test_dinov3_trains_without_a_graph(cuda, few, tmp_path, monkeypatch):
    import timm

    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, depth=1, embed_dim=48))
    options = SMALL | {"backbone": "vit_small_patch16_dinov3", "weights": "random", "size": 32}
    assert selftaught.pretrain(few, tmp_path, **options).steps == 2 and not cuda.captures


def test_a_failed_capture_names_the_way_out(few, tmp_path):
    def commit(*_):
        if cuda.capturing:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing\nand more")

    with pretending() as cuda:
        method = simclr()
        method.commit = commit
        with pytest.raises(UserError, match=r"is capturing\).*cuda_graph=false"):
            stage(method, few, tmp_path)


def test_a_stage_that_fails_ends_its_graph(cuda, few, tmp_path, monkeypatch):
    monkeypatch.setattr(loop.Loop, "record", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        stage(simclr(), few, tmp_path)
    assert cuda.captures == 1 and not cuda.graphs


def test_a_users_code_gets_a_graph_only_on_request(cuda, few, tmp_path):
    class Own(Multiview):
        pass

    selftaught.pretrain(few, tmp_path / "method", method=Own, **SMALL)
    selftaught.pretrain(few, tmp_path / "module", **SMALL | {"backbone": nn.Conv2d(3, 8, 3)})
    assert cuda.captures == 0
    selftaught.pretrain(few, tmp_path / "asked", method=Own, set={"cuda_graph": True}, **SMALL)
    assert cuda.captures == 1


def test_a_stepper_is_freed_without_the_garbage_collector(cuda, few, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    stepper = Stepper(simclr(), source_of(few, GPU), GPU, 0, "fp32")
    stepper.speed_up(compile=False, graph=True)
    stepper.close()
    stepper = weakref.ref(stepper)
    assert stepper() is None


def test_sources_share_one_copy_of_a_store(cuda, few):
    first = source_of(few, "cuda")
    second = Images(first.store, torch.device("cuda:0"), np.array([5, 7]))
    assert second.resident is first.resident is not Images(first.store, torch.device("cuda:1")).resident
    assert second.batch(np.array([1]))["images"].tolist() == [first.store.images[7].tolist()]
    copy = weakref.ref(first.resident)
    del first, second
    assert copy() is None


def test_pytorchs_cache_counts_as_free(cuda, few):
    cuda.free = 100
    assert source_of(few, "cuda").resident is None
    cuda.reserved, cuda.allocated = 900_000, 200_000
    assert devices.memory(GPU) == 700_100 and source_of(few, "cuda").resident is not None


@pytest.mark.parametrize(
    ("card", "built_for", "advice"),
    [
        ((7, 0), "sm_75 sm_80 sm_120 compute_120", "cu126"),
        ((12, 0), "sm_50 sm_90a", "newer CUDA"),
        ((8, 9), "sm_75 sm_86 sm_90", None),
        ((13, 0), "sm_120 compute_120", None),
        ((9, 4), "gfx90a gfx942", None),
    ],
)
def test_a_gpu_without_kernels_is_passed_over(card, built_for, advice, cuda, capsys):
    cuda.card, cuda.built_for = card, built_for.split()
    devices._warn_once.cache_clear()
    assert {devices.pick_device(name).type for name in (None, "auto")} == {"cpu" if advice else "cuda"}
    assert capsys.readouterr().err.count(advice or "Warning") == bool(advice)
    if advice:
        with pytest.raises(UserError, match=advice):
            devices.pick_device("cuda")


@pytest.mark.parametrize(
    ("mistake", "fault"),
    [
        (lambda x: x + torch.ones(3), "mixed devices"),
        (lambda x: x + x.to("cuda:1"), "mixed devices"),
        (lambda x: torch.ones(3)[x.long()], "mixed devices"),
        (lambda x: x.numpy(), "NumPy"),
        (lambda x: x.double(), "float64"),
        (lambda x: F.adaptive_avg_pool2d(x.expand(1, 3, 3), 2), "do not divide"),
        (lambda x: x.sum().item(), "a read by item in a capture"),
        (lambda x: x[x > 0], "in a capture"),
        (lambda x: x.cpu(), "a copy in a capture"),
        (lambda x: x.new_tensor([1, 2]), "a copy in a capture"),
        (lambda x: torch.cuda.CUDAGraph(), "outlived"),
    ],
)
def test_the_check_can_fail(mistake, fault):
    with pytest.raises(AssertionError, match=fault), pretending():
        x = torch.ones(3, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            mistake(x)
        graph.reset()


def test_the_check_finds_a_stage_that_keeps_its_graph(few, tmp_path, monkeypatch):
    monkeypatch.setattr(Stepper, "close", lambda self: None)
    with pytest.raises(AssertionError, match="outlived"), pretending():
        stage(simclr(), few, tmp_path)


def test_a_graph_replays_operators_and_not_python(cuda):
    x, factors = torch.ones(1, device="cuda"), [2, 3]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = x * factors.pop()
    x += 1
    graph.replay()
    graph.reset()
    assert y.item() == 6
