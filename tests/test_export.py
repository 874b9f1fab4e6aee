import runpy

import numpy as np
import pytest
import tifffile
import timm
import torch
from PIL import Image
from samples import write_classes

import selftaught


def pretrained(tmp_path, backbone, size, bands):
    images = write_classes(tmp_path / "images", 6, side=24, bands=bands)
    selftaught.pretrain(images, tmp_path / "run", backbone=backbone, weights="random", size=size, steps=2)
    return images, selftaught.load(tmp_path / "run").embed(images)


@pytest.mark.parametrize(
    ("library", "backbone", "size", "bands", "out"),
    [
        ("timm", "resnet18", 16, 3, "out"),
        ("timm", "test_vit", 32, 1, "it's.safetensors"),
        ("torchvision", "resnet18", 72, 5, "out.pth"),
        ("torchvision", "resnet18", 16, 3, "out"),
    ],
)
def test_the_script_gives_the_features_of_embed(library, backbone, size, bands, out, tmp_path, command):
    images, found = pretrained(tmp_path, backbone, size, bands)
    for _ in range(2):  # its own output may be replaced
        *_, script = command("export", tmp_path / "run", "--format", library, "--out", tmp_path / out)["files"]
    plain = runpy.run_path(script)
    opened = [tifffile.imread(images / name) if bands == 5 else images / name for name in found.paths]
    model = plain["load_model"]()
    assert type(model).__module__.startswith(library)
    features = model(torch.stack([plain["load_image"](image) for image in opened])).detach()
    assert np.abs(features.numpy() - found.vectors).max() < 1e-4


@pytest.mark.parametrize(("backbone", "size"), [("resnet18", 72), ("test_vit", 32)])
def test_timm_reads_the_folder_and_its_preprocessing(backbone, size, tmp_path):
    images, found = pretrained(tmp_path, backbone, size, 3)
    selftaught.export(tmp_path / "run", tmp_path / "out")
    model = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    features = model(torch.stack([transform(Image.open(images / name)) for name in found.paths])).detach()
    assert np.abs(features.numpy() - found.vectors).max() < 1e-4


def test_refusals(run, tmp_path, refusal):
    assert "--format onnx" in refusal("export", run, "--out", tmp_path / "out")
    assert "--format timm" in refusal("export", "random:test_vit", "--format=torchvision", "--out", tmp_path / "out")
    (tmp_path / "mine.pt").write_text("precious")
    assert "exists" in refusal("export", "random:resnet18", "--out", tmp_path / "mine.pt")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]
