"""Every file of a folder is read or named: arrays, previews, masks and videos."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from samples import pattern, write_image

import selftaught
from selftaught.data.clips import find_frames


def fill(folder, photos, masks=()):
    for number in range(3):
        values = (pattern("spots", number, 64) * 255).astype(np.uint8)
        mask = np.zeros((64, 64), np.uint8)
        mask[10:30, 20 + number : 50] = 255
        for name, content in (*((name, values) for name in photos), *((name, mask) for name in masks)):
            path = folder / name.format(number)
            path.parent.mkdir(parents=True, exist_ok=True)
            np.save(path, content) if path.suffix == ".npy" else Image.fromarray(content).save(path)


def named(*patterns):
    return sorted({name.format(number) for name in patterns for number in range(3)})


@pytest.mark.parametrize(
    ("read", "skipped"),
    [
        (["{}.npy"], ["preview.png"]),
        (["a/{}.npy", "b/{}.npy"], ["a/cover.jpg", "plots/loss{}.png"]),
        (["{}.jpg"], ["embeddings.npy"]),
        (["{}.jpg"], ["{}_depth.npy", "features/{}.npy"]),
    ],
)
def test_of_arrays_and_pictures_the_rarer_kind_is_named(tmp_path, read, skipped):
    fill(tmp_path, read + skipped)
    files = find_frames(tmp_path)
    assert list(files) == named(*read) and [item.path for item in files.skipped] == named(*skipped)


@pytest.mark.parametrize(
    ("photo", "mask"),
    [
        ("{}.png", "{}_mask.png"),
        ("benign/scan ({}).png", "benign/scan ({})_mask_1.png"),
        ("{}.jpg", "Mask_{}.JPG"),
        ("{}.tif", "{}-GT.tif"),
        ("{}.npy", "{}_seg.npy"),
        ("images/{}.png", "masks/{}.png"),
        ("covid/images/train/{}.png", "covid/labels/train/{}.png"),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
        ("PNGImages/{}.png", "PedMasks/{}_mask.png"),
        ("train/{}.jpg", "train_masks/{}.gif"),
        ("{}/images/a.png", "{}/masks/cell.png"),
    ],
)
def test_masks_are_named_and_not_read(tmp_path, photo, mask):
    fill(tmp_path, [photo], [mask])
    files = find_frames(tmp_path)
    assert list(files) == named(photo) and [item.path for item in files.skipped] == named(mask)


@pytest.mark.parametrize(
    ("photos", "drawings"),
    [
        (["{}.jpg", "{}_mask.jpg"], []),
        (["images/{}.png", "gt/{}.png"], []),
        ([], ["mask/{}.png", "no_mask/{}.png", "hat/{}.png"]),
        ([], ["masks/{}_mask.png"]),
    ],
)
def test_pictures_that_are_only_named_like_masks_are_read(tmp_path, photos, drawings):
    fill(tmp_path, photos, drawings)
    assert list(find_frames(tmp_path)) == named(*photos, *drawings)


def test_pretraining_says_that_it_leaves_masks_out(tmp_path, capsys):
    fill(tmp_path / "data", ["images/{}.png"], ["masks/{}.png"])
    assert selftaught.pretrain(tmp_path / "data", tmp_path / "run", backbone="tiny", size=16, steps=1).images == 3
    assert "masks/0.png: the mask of another image" in capsys.readouterr().err


@pytest.mark.parametrize("shape", [(16, 4096), (3000, 20)])
def test_long_strips_get_the_hint_to_tile(tmp_path, capsys, monkeypatch, shape):
    monkeypatch.chdir(tmp_path)
    for number in range(2):
        write_image(Path("strips", str(number)), np.random.default_rng(number).random((*shape, 1)))
    assert "--tile" in selftaught.inspect("strips").warnings[0]
    selftaught.pretrain("strips", "run", backbone="tiny", size=32, steps=1)
    assert f"about {max(shape):,} px shrink to 32" in capsys.readouterr().err
