"""Backbones, saved models and embeddings."""

import csv
import json
import shutil

import numpy as np
import pyarrow.parquet
import pytest
import timm
import torch
from PIL import Image
from samples import pattern, perturbed, same_weights, untrained, write_classes, write_image

import selftaught
from selftaught import UserError
from selftaught.migrations import upgrade_model
from selftaught.model.folder import save, write_tensors
from selftaught.model.registry import working_size

OWN = "import torch\n\ndef build():\n    print('hello')\n    return torch.nn.Conv2d(3, 12, 3)\n"


@pytest.mark.parametrize(
    ("backbone", "size"),
    [("resnet9", 16), ("resnet18", 16), ("test_vit", 32), ("test_convnext", 32), ("test_efficientnet", 32)],
)
def test_backbones_train_and_load(backbone, size, train, tmp_path):
    selftaught.pretrain(train, tmp_path, backbone=backbone, weights="random", size=size, steps=2, batch_size=4)
    model = selftaught.load(tmp_path)
    assert model.architecture.small_stem == (backbone == "resnet18")
    assert model.embed(train).vectors.shape == (60, model.width)


def test_views_take_a_size_that_the_backbone_reads():
    assert untrained("vit_tiny_patch16_224", 96).side_at(0.4) == 32
    assert untrained("mixer_s32_224", 64).side_at(0.5) == 64


def test_working_size():
    cpu, gpu = torch.device("cpu"), torch.device("cuda")
    assert working_size("resnet18", 48, True, "train", cpu) == 96
    assert working_size("resnet18", 32, False, "train", cpu) == 32
    assert [working_size("resnet18", 3000, False, "train", device) for device in (cpu, gpu)] == [128, 224]
    assert [working_size("resnet18", 3000, True, "locate", device) for device in (cpu, gpu)] == [256, 512]
    assert working_size("resnet18", 32, True, "embed", cpu) == 224
    assert working_size("vit_small_patch14_dinov2", 64, True, "train", cpu) == 126


def test_own_module_must_be_named_again(train, tmp_path, command, refusal):
    (tmp_path / "net.py").write_text(OWN)
    own, out = f"{tmp_path / 'net.py'}:build", tmp_path / "run"
    command("pretrain", train, "--backbone", own, "--steps", 2, "--out", out)
    assert "--backbone FILE.py:FUNCTION" in refusal("embed", out, train, "--out", tmp_path / "e.npz")
    assert command("embed", out, train, "--out", tmp_path / "e.npz", "--backbone", own)["width"] == 12


def test_starting_from_a_run_or_a_file(run, train, tmp_path):
    source = selftaught.load(run)
    write_tensors(tmp_path / "w.safetensors", source.backbone.state_dict())
    for name, weights in (("a", run), ("b", tmp_path / "w.safetensors")):
        selftaught.pretrain(train, tmp_path / name, backbone="tiny", weights=weights, steps=1, set={"backbone_rate": 0})
        assert torch.equal(next(selftaught.load(tmp_path / name).parameters()), next(source.parameters()))


def test_public_weights_that_cannot_be_had(train, tmp_path, monkeypatch, refusal):
    def offline(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", offline)
    assert "--weights random" in refusal("pretrain", train, "--out", tmp_path / "run")


def test_batch_norm_is_measured_on_whole_images(run, train):
    model = selftaught.load(run, device="cpu")
    read = model.preprocessing.pixels.read
    x = torch.tensor(np.stack([read(path, 16)[0] for path in train.glob("*/*")])) / 255
    convolution, norm, _ = model.backbone[0]
    torch.testing.assert_close(norm.running_mean, convolution((x - model.mean) / model.std).mean((0, 2, 3)))


def test_each_file_has_one_row_in_every_format(run, tmp_path, command):
    images = tmp_path / "images"
    names = ["=1+1.png", "a/1.png", "b/1.png", "é, ü.png"]
    for number, name in enumerate(names):
        write_image(images / name[:-4], pattern("down", number))
    (images / "b" / "0.png").write_text("broken")
    for suffix in ("npz", "csv", "parquet") * 2:  # its own output may be replaced
        done = command("embed", run, images, "--out", tmp_path / f"e.{suffix}")
        assert (done["images"], [item["path"] for item in done["skipped"]]) == (4, ["b/0.png"])
    saved = np.load(tmp_path / "e.npz")
    assert saved["paths"].tolist() == names
    alone = np.concatenate([selftaught.load(run).embed(images / name).vectors for name in names])
    assert np.allclose(saved["embeddings"], alone, atol=1e-5)
    table = pyarrow.parquet.read_table(tmp_path / "e.parquet").to_pydict()
    assert table["path"] == names and np.array_equal(table["embedding"], saved["embeddings"])
    rows = list(csv.reader((tmp_path / "e.csv").read_text(encoding="utf-8").splitlines()))[1:]
    assert [row[0] for row in rows] == ["'=1+1.png", *names[1:]]
    assert np.array_equal(np.array([row[1:] for row in rows], np.float32), saved["embeddings"])


def test_every_band_counts_and_scaling_travels_with_the_model(tmp_path):
    selftaught.pretrain(write_classes(tmp_path / "cubes", 12, bands=13), tmp_path / "run", backbone="tiny", steps=2)
    model, cube = selftaught.load(tmp_path / "run"), pattern("across", 0, bands=13)
    write_image(tmp_path / "new" / "a", cube)
    write_image(tmp_path / "new" / "b", cube * (np.arange(13) != 12))
    write_image(tmp_path / "new" / "c", cube[..., :5])
    found = model.embed(tmp_path / "new")
    assert np.allclose(found.vectors[0], model.embed(tmp_path / "cubes").vectors[0], atol=1e-5)
    assert not np.allclose(*found.vectors, atol=1e-2)
    assert found.skipped[0].reason == "it has 5 bands, but the model reads 13"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99}, "format 99"),
        ({"head": []}, "do not fit"),
        ({"architecture": {}}, "damaged"),
        ({"architecture": {"name": "net.py:build", "channels": 3, "size": 16}}, "Unknown backbone"),
    ],
)
def test_a_changed_model_is_refused(change, message, run, tmp_path):
    record = shutil.copytree(run, tmp_path / "copy") / "model.json"
    assert same_weights(selftaught.load(record.parent), selftaught.load(run))
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    with pytest.raises(UserError, match=message):
        selftaught.load(record.parent)


@pytest.mark.parametrize("backbone", ["test_resnet", "test_efficientnet"])
def test_pretraining_begins_level_with_trained_weights(backbone, train, tmp_path):
    """Their batch norm has the statistics of other images, as that of public weights has."""
    source = perturbed(backbone, 32)
    source.calibrate([torch.rand(64, 3, 32, 32)])
    save(source, tmp_path / "start")
    selftaught.pretrain(train, tmp_path / "run", weights=tmp_path / "start", steps=1, set={"backbone_rate": 0})
    before, after = source.embed(train).vectors, selftaught.load(tmp_path / "run").embed(train).vectors
    assert np.linalg.norm(after - before) < 0.05 * np.linalg.norm(before)


def test_python_takes_what_people_give_it(train):
    model = selftaught.load("random:tiny")
    assert len(model.embed(train.glob("*/*")).vectors) == 60
    for pixels in (Image.new("RGB", (8, 8)), [Image.new("RGB", (8, 8))], np.zeros((8, 8, 3))):
        assert len(model.embed(pixels).vectors) == 1


@pytest.mark.parametrize("suffix", [".csv", ".npz", ".parquet"])
def test_edited_embeddings_are_not_replaced(suffix, run, train, tmp_path, command, refusal):
    words = "embed", run, train, "--out", (out := tmp_path / f"e{suffix}")
    assert command(*words) == command(*words)
    edited = out.read_bytes() + b"mine"
    out.write_bytes(edited)
    assert "exists" in refusal(*words) and out.read_bytes() == edited


def test_an_old_record_gains_every_key_of_todays(train, tmp_path):
    selftaught.pretrain(train, tmp_path, backbone="tiny", steps=1, batch_size=4)
    old, today = (json.loads((tmp_path / "model.json").read_text()) | {"pretrained_by": None} for _ in range(2))
    del old["tile"], old["pretrained_by"], old["architecture"]["layer_norm"]
    del old["preprocessing"]["edges"], old["preprocessing"]["pixels"]["bands"]
    for layer in old["head"]:
        del layer["smooth"]
    assert upgrade_model(old) == upgrade_model(today) == today and "edges" not in old["preprocessing"]
    assert upgrade_model({"text": {"name": "bert"}}) == {"text": {"name": "bert", "checksum": None}}


def test_a_model_embeds_in_tiles_as_the_command_does(tmp_path):
    scenes, run = tmp_path / "scenes", tmp_path / "run"
    scenes.mkdir()
    for name, side in (("large.png", 48), ("small.png", 16)):
        Image.fromarray(np.random.default_rng(side).integers(256, size=(side, side, 3), dtype="u1")).save(scenes / name)
    selftaught.pretrain(scenes, run, backbone="tiny", steps=1, tile=16)
    model = selftaught.load(run)
    for options, count in (({}, 10), ({"tile": 32}, 5)):
        selftaught.embed(run, scenes, tmp_path / f"{count}.npz", **options)
        written, found = np.load(tmp_path / f"{count}.npz"), model.embed(scenes, **options)
        assert found.paths == list(written["paths"]) and len(found.paths) == count
        np.testing.assert_array_equal(found.vectors, written["embeddings"])
    assert model.embed(found.files).paths == found.paths  # tiles are not cut again, even larger ones
    assert model.embed(scenes, tile=0).paths == ["large.png", "small.png"]
