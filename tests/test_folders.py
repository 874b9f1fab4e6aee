"""Folders as they come, scenes in tiles, chosen bands, `inspect`, and the cache."""

import errno
import hashlib
import pickle
import runpy
import shutil
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from samples import pattern, read_rows, write_classes, write_image, write_labels

import selftaught
from selftaught.atomic import file_hash
from selftaught.data.files import Files, find_images, set_aside
from selftaught.data.formats import decode
from selftaught.data.parts import split_tile, tile_names
from selftaught.data.store import open_store
from selftaught.data.survey import survey
from selftaught.data.tiling import in_tiles


def test_a_flat_and_a_nested_folder_make_the_same_network(tmp_path):
    sizes = []
    for name, count, inner in (("flat", 4, ""), ("nested", 12, "{0}/b/c/")):
        for number in range(count):
            write_image(tmp_path / name / f"{inner.format(number)}{number}", pattern("down", number))
        assert selftaught.pretrain(tmp_path / name, tmp_path / name / "run", backbone="tiny", steps=1).images == count
        assert len(find_images(tmp_path / name)) == count
        sizes.append(sum(weight.numel() for weight in selftaught.load(tmp_path / name / "run").parameters()))
    assert sizes[0] == sizes[1]


def test_a_link_up_does_not_bring_in_the_neighbours(tmp_path):
    write_classes(tmp_path / "test", 1)
    (write_classes(tmp_path / "train", 1) / "up").symlink_to("..")
    assert list(find_images(tmp_path / "train")) == ["across/000.png"]


def test_a_runs_arrays_are_no_images(tmp_path):
    (tmp_path / "run" / "candidates").mkdir(parents=True)
    for name in ("a.npy", "run/run.json", "run/candidates/public-probe.npy"):
        (tmp_path / name).touch()
    assert list(find_images(tmp_path)) == ["a.npy"]


def test_pictures_that_were_set_aside_count_only_on_their_own(tmp_path):
    images = write_classes(tmp_path / "images", 1)
    for name in "ab":
        set_aside(images, [write_image(images / "out" / name, pattern("down", 0)), tmp_path / "elsewhere.png"])
    write_image(images / "out" / "mine", pattern("down", 0))
    assert list(find_images(images)) == ["across/000.png", "out/mine.png"] and len(find_images(tmp_path)) == 2
    assert len(find_images(images / "out")) == 3


@given(height=st.integers(1, 40), width=st.integers(1, 40), tile=st.integers(8, 20))
def test_tiles_are_whole_and_cover_the_scene(height, width, tile):
    covered = np.zeros((height, width), bool)
    for name in tile_names("a#b.tif", (height, width), tile):
        scene, place = split_tile(name)
        x, y, w, h = place or (0, 0, width, height)
        assert scene == "a#b.tif" and covered[y : y + h, x : x + w].shape == (min(tile, height), min(tile, width))
        covered[y : y + h, x : x + w] = True
    assert covered.all()


@pytest.mark.parametrize("bands", [3, 5])
def test_a_tile_of_chosen_bands_holds_those_pixels(bands, tmp_path):
    scene = np.random.default_rng(0).integers(256, size=(30, 40, bands), dtype=np.uint8)
    tifffile.imwrite(
        tmp_path / "a.tif", scene, photometric="rgb", planarconfig="contig", extrasamples=[0] * (bands - 3)
    )
    store = open_store(in_tiles(find_images(tmp_path), 16), 16, bands=(3, 1))
    assert store.files.name(5) == "a.tif#xywh=24,14,16,16"
    assert np.array_equal(store.images[5], scene[14:, 24:, [2, 0]].transpose(2, 0, 1))


def test_a_model_keeps_its_tiles_and_bands(tmp_path, command, refusal):
    scene = write_image(tmp_path / "scenes" / "a", pattern("spots", 0, side=64, bands=7))
    words = ["pretrain", scene.parent, "--backbone=test_resnet", "--weights=random", "--steps=1", "--tile=16", "--out"]
    assert "has 7. Bands count from 1" in refusal(*words, tmp_path / "run", "--bands=2,8")
    assert "such as 4,3,2" in refusal(*words, tmp_path / "run", "--bands=0")
    assert command(*words, tmp_path / "run", "--bands=4,3,2")["images"] == 16
    command("embed", tmp_path / "run", scene.parent, "--out", tmp_path / "e.npz")
    script, saved = (
        runpy.run_path(selftaught.export(tmp_path / "run", tmp_path / "out").files[-1]),
        np.load(tmp_path / "e.npz"),
    )
    found = script["load_model"]()(script["load_image"](tifffile.imread(scene)[:16, 16:32])[None])
    assert saved["paths"][1] == "a.tif#xywh=16,0,16,16"
    np.testing.assert_allclose(found.detach()[0], saved["embeddings"][1], atol=1e-3)

    command("suggest", tmp_path / "run", scene.parent, "-n", 6, "--out", tmp_path / "ask.csv")
    labels = write_labels(
        tmp_path / "l.csv", [(row["path"], "ab"[n % 2]) for n, row in enumerate(read_rows(tmp_path / "ask.csv"))]
    )
    assert (
        command("finetune", tmp_path / "run", "--train", labels, "--steps=1", "--out", tmp_path / "tuned")["labels"]
        == 6
    )
    assert (
        command("predict", tmp_path / "tuned", scene.parent, "--tile=16", "--out", tmp_path / "p.csv")["images"] == 16
    )


def test_inspect(held_out, tmp_path, command):
    images = write_classes(tmp_path / "images", 9)
    shutil.copy(images / "down" / "001.png", images / "spots" / "again.png")
    shutil.copy(held_out / "across" / "300.png", images / "across" / "leak.png")
    write_image(images / "five", pattern("down", 50, side=20, bands=5))
    (images / "empty.png").touch()
    (images / "cut.png").write_bytes((images / "down" / "001.png").read_bytes()[:200])
    found = command("inspect", images, "--test", held_out)
    assert (found["images"], found["duplicates"]) == (12, [["down/001.png", "spots/again.png"]])
    assert sorted(item["path"] for item in found["skipped"]) == ["cut.png", "empty.png"]
    assert (
        found["kinds"] == {"3 bands, 8 bits": 11, "5 bands, over 8 bits": 1} and found["sizes"]["largest"] == "20 x 20"
    )
    assert found["classes"] == {"across": 4, "spots": 4, "down": 3} and found["test_copies"] == ["across/300.png"]
    assert "five.tif has 5" in found["warnings"][0]


def test_inspect_reads_labels_and_tiles_as_training_does(tmp_path):
    scene = (pattern("spots", 0, side=32) * 255).astype(np.uint8)
    with tifffile.TiffWriter(write_classes(tmp_path / "images", 2) / "scene.tif") as file:
        file.write(scene, metadata=None)
        file.write(scene[::2, ::2], subfiletype=1, metadata=None)
    write_image(tmp_path / "same", scene / 255)
    (tmp_path / "bad.png").touch()
    rows = [("images/across/000.png", "a", "x"), ("bad.png", "b", "y")]
    train = write_labels(tmp_path / "train.csv", rows, header=("path", "label", "group"))
    test = write_labels(tmp_path / "test.csv", [("same.png", "a", "x")], header=("path", "label", "group"))
    found = selftaught.inspect(tmp_path / "images", train=train, test=test, tile=16)
    assert (found.images, len(found.test_copies)) == (6, 4)
    for words, warning in zip(
        ("bad.png (the file is empty)", "such as 'x'", "scene.tif,"), found.warnings, strict=True
    ):
        assert words in warning


def test_the_cache_keeps_to_its_cap_and_clears_only_its_own(tmp_path, monkeypatch, command):
    monkeypatch.setenv("SELFTAUGHT_CACHE", str(tmp_path))
    monkeypatch.setenv("SELFTAUGHT_CACHE_GB", "0.00003")
    folders = [write_classes(tmp_path / f"{number}-mine", 4, first=number) for number in range(3)]
    first, *_ = [open_store(find_images(folder), 32) for folder in folders]
    assert command("cache")["stores"] == 2 and first.images.any()
    cleared = command("cache", "--clear")
    assert cleared["freed"] > 24_000 and cleared["bytes"] == 0 and len(find_images(folders[0])) == 4
    assert open_store(find_images(folders[0]), 32).digest == first.digest


def test_one_odd_file_among_many_jpegs_still_counts(tmp_path, monkeypatch):
    monkeypatch.setattr("selftaught.data.survey.SAMPLE", 2)
    for number in range(20):
        Image.new("L", (8, 8)).save(tmp_path / f"{number}.jpg")
    Image.new("RGB", (8, 8)).save(tmp_path / "colour.jpg")
    assert survey(find_images(tmp_path)).channels == 3
    for number in range(20):
        Image.new("RGB", (8, 8)).save(tmp_path / f"{number}.jpg")
    Image.fromarray(np.full((8, 8), 4000, np.uint16)).save(tmp_path / "deep.png")
    assert survey(find_images(tmp_path)).high == (4095,) * 3


def test_each_part_of_a_file_has_its_own_digest(tmp_path, monkeypatch):
    for name in ("a.tif", "copy.tif", "a.mp4"):
        (tmp_path / name).write_bytes(name[-3:].encode())
    opened = []
    monkeypatch.setattr("selftaught.data.files.file_hash", lambda path: opened.append(path.name) or file_hash(path))
    names = ["a.tif", "a.tif#page=2", "a.mp4#000123", "a.tif#xywh=0,0,8,8", "a.tif#page=2#xywh=0,0,8,8", "a.mp4#000124"]
    *digests, copy, missing = Files.of(tmp_path, [*names, "copy.tif#page=2", "gone.tif#page=2"]).hashes()
    assert all(digests) and len(set(digests)) == len(names)
    assert digests[0] == hashlib.sha256(b"tif").hexdigest()[:12]  # saved models hold these
    assert (copy, missing) == (digests[1], "")
    assert opened == ["a.tif", "a.mp4", "copy.tif", "gone.tif"]


def test_a_model_is_not_scored_on_the_tiles_whose_labels_it_saw(tmp_path, command, refusal):
    scene = write_image(tmp_path / "a", pattern("spots", 0, side=64))
    rows = [(name, "ab"[number % 2]) for number, name in enumerate(tile_names(scene.name, (64, 64), 16))]
    train = write_labels(tmp_path / "train.csv", rows[:8])
    command("finetune", "random:tiny", "--train", train, "--steps=1", "--out", tmp_path / "tuned")
    assert "learned from the labels of all" in refusal("evaluate", tmp_path / "tuned", "--test", train)
    others = write_labels(tmp_path / "test.csv", rows[8:])
    assert "other parts of their files" in refusal("evaluate", tmp_path / "tuned", "--test", others)


@pytest.fixture
def disk(monkeypatch):
    """A disk that fails to give the pixels, or the headers, of the files named in it. It logs what is decoded."""
    disk = SimpleNamespace(bad_pixels=set(), bad_headers=set(), decoded=[])
    decode_file, file_header = decode._decode_file, decode._file_header

    def pixels(path, *rest):
        disk.decoded.append(path.name)
        if path.name in disk.bad_pixels:
            raise OSError(errno.EIO, "Input/output error")
        return decode_file(path, *rest)

    def header(path):
        if path.name in disk.bad_headers:
            raise OSError(errno.ESTALE, "Stale file handle")
        return file_header(path)

    monkeypatch.setattr(decode, "_decode_file", pixels)
    monkeypatch.setattr(decode, "_file_header", header)
    return disk


def test_a_file_with_an_io_error_is_tried_again_on_its_own(tmp_path, disk):
    for number in range(3):
        write_image(tmp_path / str(number), pattern("spots", number))
    (tmp_path / "cut.png").write_bytes((tmp_path / "0.png").read_bytes()[:200])  # Pillow's OSError has no errno
    disk.bad_pixels = {"1.png"}
    first = open_store(find_images(tmp_path), 16)
    assert asdict(first.files.skipped[0]) == {"path": "1.png", "reason": "Input/output error"}

    disk.decoded.clear()
    assert open_store(find_images(tmp_path), 16).digest == first.digest and disk.decoded == ["1.png"]

    disk.bad_pixels.clear()
    assert pickle.loads(pickle.dumps(first)).digest == first.digest  # the processes of one run must agree
    assert list(open_store(find_images(tmp_path), 16).files) == ["0.png", "1.png", "2.png"]

    disk.decoded.clear()
    assert len(open_store(find_images(tmp_path), 16)) == 3 and not disk.decoded


@pytest.mark.parametrize("header_fails", [True, False])
def test_an_io_error_does_not_spoil_the_survey(header_fails, tmp_path, disk):
    for top in (100, 4000):
        Image.fromarray(np.linspace(0, top, 64).reshape(8, 8).astype(np.uint16)).save(tmp_path / f"{top}.png")
    files = find_images(tmp_path)
    disk.bad_pixels = {"4000.png"}
    disk.bad_headers = {"4000.png"} if header_fails else set()
    assert open_store(files, 8).pixels.high[0] <= 100

    disk.decoded.clear()
    assert len(open_store(files, 8)) == 1 and "100.png" not in disk.decoded

    disk.bad_pixels = disk.bad_headers = set()
    store = open_store(files, 8)
    assert len(store) == 2 and store.pixels == survey(files)
