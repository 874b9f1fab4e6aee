"""The pretext tasks: their parts, their shortcuts, and what is made with them."""

import json
import runpy
from itertools import combinations

import numpy as np
import pytest
import tifffile
import timm
import torch
from PIL import Image
from samples import method_for, pattern, same_weights, source_of, untrained, write_classes, write_clips, write_image
from torch.testing import assert_close

import selftaught
from selftaught.engine.step import Stepper
from selftaught.method.pretext.clustering import RunningKMeans, k_means, whiten
from selftaught.method.pretext.deepcluster import DeepCluster
from selftaught.method.pretext.jigsaw import distant_permutations
from selftaught.model import save
from selftaught.model.painters import Enlarger, scaled
from selftaught.model.task_nets import Options
from selftaught.nets.stages import output_and_stages, pooled
from selftaught.settings import override
from selftaught.views import Dice, lab, tiles
from selftaught.views.holes import draw_holes
from selftaught.views.render import render

SWITCHES = {
    "jigsaw": ["permutations=5", "equalise=false"],
    "colorization": ["loss=l2"],
    "inpainting": ["mask=central", "mask=block", "adversarial=0"],
    "super-resolution": ["features=discriminator", "factor=2", "perceptual=0", "adversarial=0"],
    "deepcluster": ["edges=true", "cluster_every=1", "memory=64"],
    "synthetic": ["adversarial=0"],
    "gan": ["features=encoder"],
}


def dice(count):
    return Dice(torch.arange(count))


def quick(images, out, method, **options):
    return selftaught.pretrain(images, out, method=method, **{"backbone": "tiny", "steps": 3} | options)


@pytest.mark.parametrize("name", SWITCHES)
def test_each_switch_changes_what_is_learned(name, train):
    seen = []
    for switch in ("lr=0.01", *SWITCHES[name]):
        method = method_for(name, **{"lr": 0.01} | dict([switch.split("=")]))
        stepper = Stepper(method, source_of(train), torch.device("cpu"), 0, "fp32")
        assert all(stepper(step, 3).isfinite().all() for step in range(3))
        assert not any(same_weights(method.model.backbone, other) for other in seen), switch
        seen.append(method.model.backbone)


def test_the_perceptual_term_can_read_public_weights(train, tmp_path, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **options: create(name, **options))
    for name in ("none", "test_resnet"):
        quick(train, tmp_path / name, "super-resolution", set={"perceptual_net": name, "perceptual": 100})
    assert not same_weights(*(selftaught.load(tmp_path / name) for name in ("none", "test_resnet")))


def test_permutations_are_far_apart():
    def closest(count):
        chosen = distant_permutations(count)
        assert (np.sort(chosen) == np.arange(9)).all()
        return min((a != b).sum() for a, b in combinations(chosen, 2))

    assert closest(5) == 9 and closest(64) >= 7


def test_tiles_are_whole_pixels_and_never_touch():
    side = tiles.span(8, 4, 1)
    x = torch.arange(side**2.0).view(1, 1, side, side).expand(50, -1, -1, -1)
    cut = tiles.cut_tiles(x, dice(50), 8, 4, 1).view(3, 3, 50, 8, 8)
    assert_close(cut - cut[..., :1, :1], x[0, 0, :8, :8].expand_as(cut), atol=0.02, rtol=0)
    gaps = cut[:, 1:, :, 0, 0].round() % side - cut[:, :-1, :, 0, -1].round() % side - 1
    assert set(gaps.unique().tolist()) == {2, 3, 4, 5, 6}


def test_brightness_and_colour_fringes_are_no_cue():
    x = torch.rand(20, 3, 8, 8)
    assert_close(tiles.equalise(x + torch.rand(20, 1, 1, 1)), tiles.equalise(x))
    assert ((tiles.drop_colour(x, dice(20), 1.0).std((2, 3)) > 0.01).sum(1) == 1).all()


def test_a_jigsaws_answer_is_the_order_of_its_tiles():
    method, answers = method_for("jigsaw"), torch.tensor([[3, 60]])
    shuffled = method.shuffled(torch.arange(18), answers)  # tile t of image i is 2 t + i
    assert torch.equal(shuffled, 2 * method.orders[answers[0]] + torch.tensor([[0], [1]]))


def test_lab_against_known_colours():
    colours = torch.tensor([[1.0, 1, 1], [1, 0, 0], [0, 0, 1], [0.5, 0.5, 0.5]])
    known = [[100, 0, 0], [53.24, 80.09, 67.20], [32.30, 79.19, -107.86], [53.39, 0, 0]]
    assert_close(lab.to_lab(colours), torch.tensor(known), atol=0.05, rtol=0)
    x = torch.rand(4, 3, 5, 5)
    assert_close(lab.to_rgb(lab.to_lab(x)), x, atol=1e-4, rtol=0)
    assert torch.cdist(lab.to_lab(x)[:, 1:].movedim(1, -1).flatten(0, 2), lab.colour_bins()).amin(1).max() < 7.1


def test_rare_colours_weigh_more(train):
    stepper = Stepper(method_for("colorization"), source_of(train), torch.device("cpu"), 0, "fp32")
    stepper(0, 1)
    weights, prior = stepper.method.task_net.weights(), stepper.method.task_net.prior
    assert weights.argmin() == prior.argmax() and (weights * prior).sum() == pytest.approx(1)


@pytest.mark.parametrize("shape", ["central", "block", "region"])
def test_holes_cover_up_to_a_quarter_or_so(shape):
    holes = draw_holes(shape, dice(40), 32)
    assert 0.2 < holes.float().mean() < 0.27 and torch.equal(holes[0], holes[1]) == (shape == "central")


def test_k_means_finds_clusters_that_whitening_uncovers():
    truth = torch.arange(200) % 2
    x = torch.randn(200, 2, generator=torch.Generator().manual_seed(0)) * torch.tensor([50, 0.01])
    x[:, 1] += truth
    found = k_means(whiten(x, 2), 8, np.random.default_rng(0))
    assert len(found.unique()) == 8 and all(len(truth[found == n].unique()) == 1 for n in range(8))


def test_running_k_means_finds_the_groups_of_a_stream_and_revives_empty_clusters():
    torch.manual_seed(0)
    clusters, truth = RunningKMeans(8, count=8, memory=16, temperature=0.1), torch.arange(64) % 3
    for step in range(40):
        z = torch.eye(8)[truth] + 0.1 * torch.randn(64, 8)
        clusters.update(z, Dice(torch.tensor([step])))
    found = clusters(z).argmax(1)
    assert len(found.unique()) >= 7 and all(len(truth[found == n].unique()) == 1 for n in found.unique())


def test_deepcluster_resumes_a_run_that_clustered_whole_passes(train, tmp_path, monkeypatch):
    """Release 0.3.0 had these defaults, and its record holds neither `memory` nor `temperature`."""
    usual, options = DeepCluster.defaults, {"backbone": "tiny_0.25x", "steps": 5, "batch_size": 30}
    earlier = {"cluster_every": 1, "edges": True, "views": 1, "optimizer": "sgd"}
    with monkeypatch.context() as patch:
        patch.setattr(DeepCluster, "defaults", lambda job: override(usual(job), earlier))
        quick(train, tmp_path / "straight", "deepcluster", **options)
        patch.setattr(DeepCluster, "commit", lambda self, outputs, batch, progress: 1 / int(progress < 0.5))
        with pytest.raises(ZeroDivisionError):
            quick(train, tmp_path / "stopped", "deepcluster", set={"checkpoint_seconds": 0}, **options)
    record = json.loads((tmp_path / "stopped" / "run.json").read_text())
    del record["chosen"]["settings"]["memory"], record["chosen"]["settings"]["temperature"]
    (tmp_path / "stopped" / "run.json").write_text(json.dumps(record))
    quick(train, tmp_path / "stopped", "deepcluster", **options)
    straight, stopped = (selftaught.load(tmp_path / name) for name in ("straight", "stopped"))
    assert same_weights(straight, stopped) and stopped.preprocessing.edges


def test_deepcluster_draws_clusters_equally_often():
    method = method_for("deepcluster", cluster_every=1)
    method.allocate(60)
    method.labels.copy_((torch.arange(60) < 5).long())
    assert method.labels[method.order(np.random.default_rng(0))].sum() == 30


def test_rendered_normals_are_those_of_the_rendered_depth():
    scene, across = render(dice(8), 96), (torch.arange(96) + 0.5) / 96 - 0.5
    points = scene.depth * torch.stack([*torch.meshgrid(across, across, indexing="xy"), torch.ones(96, 96)])
    right, below = (points.diff(dim=axis)[..., :95, :95] for axis in (3, 2))
    cosines = torch.cosine_similarity(torch.linalg.cross(below, right, dim=1), scene.normals[..., :95, :95])
    edges = scene.edges[:, 0, :95, :95] > 0
    assert (cosines[~edges] > 0.98).float().mean() > 0.97 and cosines[edges].mean() < 0.7
    assert 0.01 < edges.float().mean() < 0.2


def test_synthetic_reads_the_users_renders(train, tmp_path, refusal):
    scene, folder = render(dice(4), 24), tmp_path / "renders"
    (folder / "depth").mkdir(parents=True)
    for number, (image, depth, normals, _) in enumerate(zip(*scene, strict=True)):
        write_image(folder / "image" / str(number), image.permute(1, 2, 0).numpy())
        write_image(folder / "normal" / str(number), (normals.permute(1, 2, 0).numpy() + 1) / 2)
        tifffile.imwrite(folder / "depth" / f"{number}.tif", depth[0].numpy())
    done = quick(train, tmp_path / "run", "synthetic", steps=60, batch_size=8, set={"renders": folder})
    assert done.task["angle"] < 30 and done.task != quick(train, tmp_path / "own", "synthetic", batch_size=8).task
    (folder / "depth" / "2.tif").unlink()
    words = ["--method=synthetic", "--backbone=tiny", f"--set=renders={folder}", "--out", tmp_path / "again"]
    assert "no file for the render 2" in refusal("pretrain", train, *words)


def test_methods_refuse_what_they_cannot_learn_from(train, tmp_path, refusal):
    for number in range(4):
        write_image(tmp_path / "grey" / str(number), pattern("down", number, bands=1).repeat(3, 2))
    words = ["--backbone=tiny", "--out", tmp_path / "run"]
    assert "that have colour" in refusal("pretrain", tmp_path / "grey", "--method=colorization", *words)
    assert "no right way up" in refusal("pretrain", train, "--method=rotation", "--domain=overhead", *words)
    assert "five frames in a row" in refusal("pretrain", train / "down", "--method=frame-order", *words)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("method", "factor"), [("colorization", 1), ("inpainting", 1), ("super-resolution", 2)])
def test_predict_paints_images_of_any_size(method, factor, train, tmp_path, command, refusal):
    quick(train, tmp_path / "run", method)
    write_image(tmp_path / "new" / "wide", pattern("down", 0, side=45)[:7])
    write_image(tmp_path / "new" / "sub" / "grey", pattern("down", 0, side=50, bands=1))
    (tmp_path / "new" / "bad.png").touch()
    words = ["predict", tmp_path / "run", tmp_path / "new", "--out"]
    for _ in range(2):
        done = command(*words, tmp_path / "out")
    assert (done["images"], done["skipped"][0]["path"]) == (2, "bad.png")
    assert Image.open(tmp_path / "out" / "wide.png").size == (45 * factor, 7 * factor)
    assert Image.open(tmp_path / "out" / "sub" / "grey.png").mode == "RGB"
    assert "not this command's own" in refusal(*words, tmp_path / "new")
    assert len(json.loads((tmp_path / "run" / "report.json").read_text())["pictures"]) == 3


def test_inpainting_changes_only_the_mask_and_never_looks_under_it(tmp_path, refusal):
    quick(write_classes(tmp_path / "train", 9, bands=5), tmp_path / "run", "inpainting")
    image, mask = pattern("down", 0, side=40, bands=5), np.zeros((40, 40, 1))
    mask[5:19, 20:33] = 1
    for name, values in (("a", image), ("b", image * (1 - mask))):
        write_image(tmp_path / "new" / name, values), write_image(tmp_path / "masks" / name, mask)
    selftaught.predict(tmp_path / "run", tmp_path / "new", tmp_path / "out", masks=tmp_path / "masks")
    a, b, given = (tifffile.imread(tmp_path / name) for name in ("out/a.tif", "out/b.tif", "new/a.tif"))
    assert np.array_equal(a, b) and np.median(abs(a - given)[:5]) < 1 and abs(a - given)[5:19, 20:33].mean() > 50
    write_image(tmp_path / "masks" / "b", mask[:9])
    words = ["--masks", tmp_path / "masks", "--out", tmp_path / "out"]
    assert "b.png must be 40 x 40" in refusal("predict", tmp_path / "run", tmp_path / "new", *words)


@torch.no_grad()
def test_an_enlargers_tiles_leave_no_seam():
    x = torch.rand(1, 3, 5, 23)
    untaught = Enlarger(untrained(), Options(16, factor=3)).eval()
    assert_close(untaught.paint(x, None), scaled(x, (15, 69)).clamp(0, 1))


@pytest.mark.parametrize("backbone", ["test_resnet", "vit_mini_patch4", "resnet10_0.125x"])
@pytest.mark.parametrize("name", ["super-resolution", "frame-order"])
def test_tasks_that_read_maps_take_other_backbones(name, backbone, tmp_path):
    assert quick(
        write_clips(tmp_path / "clips", 20), tmp_path / "run", name, backbone=backbone, size=20, steps=1, batch_size=4
    ).task


def test_every_layer_is_scored_and_can_be_embedded(run, train, held_out, tmp_path, command, refusal):
    words = ["evaluate", run, "--train", train, "--test", held_out, "--layer"]
    every, second = command(*words, "all"), command(*words, 2)
    assert [row["layer"] for row in every["layers"]] == [1, 2, 3, 4] and every["layers"][1] == second
    assert command("embed", run, train, "--layer", 2, "--out", tmp_path / "e.npz")["width"] == 64 * 4 * 4
    assert "from 1 to 4" in refusal(*words, 5) and "stage's number" in refusal(*words, "last")


@pytest.mark.parametrize("format", ["timm", "torchvision", "onnx"])
def test_a_cut_model_that_reads_edges_exports(format, train, tmp_path):
    import onnxruntime

    model = untrained("resnet18", 24)
    model.preprocessing = selftaught.model.Preprocessing(**vars(model.preprocessing) | {"edges": True})
    save(model, tmp_path / "run")
    image = next(train.glob("*/*"))
    selftaught.embed(tmp_path / "run", image, tmp_path / "e.npz", layer=3)
    files = selftaught.export(tmp_path / "run", tmp_path / "out", format=format, layer=3).files
    if format == "onnx":
        x = model.preprocessing.pixels.read(image, 24)[0][None] / np.float32(255)
        (found,) = onnxruntime.InferenceSession(files[0]).run(None, {"images": x})
    else:
        script = runpy.run_path(files[-1])
        found = script["load_model"]()(script["load_image"](image)[None]).detach()
    np.testing.assert_allclose(found, np.load(tmp_path / "e.npz")["embeddings"], atol=1e-4)


@pytest.mark.parametrize("backbone", ["tiny", "test_resnet", "test_vit", "test_efficientnet"])
@torch.no_grad()
def test_one_pass_gives_the_output_and_every_stage(backbone):
    model, x = untrained(backbone, 32).eval(), torch.rand(2, 3, 32, 32)
    expected = [model(x), *map(pooled, model.maps(x))]
    torch.testing.assert_close(output_and_stages(model.backbone, model.prepare(x)), expected)
