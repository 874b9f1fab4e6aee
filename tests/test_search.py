"""Suggesting, searching and finding copies."""

import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from samples import pattern, read_rows, write_classes, write_image, write_labels

import selftaught
from selftaught.commands import search
from selftaught.data.labels.classes import read_labels
from selftaught.evaluation import duplicates, lookalikes
from selftaught.evaluation.coverage import representatives


def test_representatives_cover_rare_clusters():
    centres, members = 10 * torch.eye(8), torch.tensor([0] * 90 + [1] * 6 + [2] * 2 + [3] * 2)
    features = centres[members] + 0.1 * torch.randn(100, 8, generator=torch.Generator().manual_seed(0))
    picked = members[representatives(features, 4)].tolist()
    assert picked[:2] == [0, 1] and set(picked) == {0, 1, 2, 3}
    assert len(representatives(centres[members], 50)) == 4  # copies are not worth labelling twice


def test_suggested_sheet_becomes_labels(run, train, tmp_path, command, refusal):
    sheet = tmp_path / "sheets" / "todo.csv"
    for _ in range(2):  # while blank, it may be replaced
        done = command("suggest", run, train, "--count", 9, "--out", sheet)
    assert len(Counter(path.split("/")[0] for path in done["paths"])) == 3
    rows = [(row["path"], row["path"].split("/")[-2] if number else "") for number, row in enumerate(read_rows(sheet))]
    assert len(read_labels(write_labels(sheet, rows))) == 8
    assert "exists" in refusal("suggest", run, train, "--out", sheet)
    more = command("suggest", run, train, "--count", 20, "--train", sheet, "--out", tmp_path / "more.csv")["paths"]
    assert len(more) == 20 and not set(more) & set(done["paths"][1:])
    assert len(read_labels(tmp_path / "more.csv")) == 8 and len(read_rows(tmp_path / "more.csv")) == 28


def test_nearest_images_in_parts(run, train, held_out, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "AT_ONCE", 4)
    found = selftaught.search(run, train, query=held_out / "down", count=5, out=tmp_path / "m.csv")
    bank, queries = (selftaught.load(run).embed(folder) for folder in (train, held_out / "down"))
    cosines = torch.cosine_similarity(torch.tensor(queries.vectors)[:, None], torch.tensor(bank.vectors), dim=2)
    assert [match.path for match in found.matches] == [bank.paths[row] for row in cosines.topk(5).indices.flatten()]
    assert [float(row["similarity"]) for row in read_rows(tmp_path / "m.csv")] == pytest.approx(
        cosines.topk(5).values.flatten().tolist(), abs=1e-5
    )


def test_near_duplicates(run, tmp_path, monkeypatch, command):
    monkeypatch.setattr(lookalikes, "BLOCK", 7)
    monkeypatch.setattr(search, "BLOCK", 7)
    images = write_classes(tmp_path, 30, side=48)
    Image.open(images / "down" / "001.png").resize((96, 96)).save(images / "larger.jpg", quality=95)
    shutil.copy(images / "down" / "001.png", images / "same.png")
    for name, colour in (("red", "#f00"), ("red again", "#f00"), ("green", "#0f0")):
        Image.new("RGB", (48, 48), colour).save(images / f"{name}.png")
    expected = [["down/001.png", "larger.jpg", "same.png"], ["red again.png", "red.png"]]
    assert command("search", run, images)["duplicates"] == expected
    assert sum(map(len, command("search", run, images, "--threshold", 0.5)["duplicates"])) > 20


def test_aligned_parts_are_not_copies_of_each_other(run, tmp_path):
    part, rng = pattern("spots", 0, side=32), np.random.default_rng(0)
    for number in range(40):
        write_image(tmp_path / f"{number:02}", (part + rng.normal(0, 0.01, part.shape)).clip(0, 1))
    shutil.copy(tmp_path / "07.png", tmp_path / "copy.png")
    assert selftaught.search(run, tmp_path).duplicates == [["07.png", "copy.png"]]


def test_joining_follows_chains_across_blocks():
    blocks = [([0, 2], [1, 3]), ([3], [1]), ([5], [5])]
    units = duplicates.join(np.arange(6), (tuple(map(np.array, block)) for block in blocks))
    assert len(set(units[:4])) == 1 and len(set(units)) == 3


def test_many_embeddings_are_paged_out_and_the_same(run, train, monkeypatch):
    model = selftaught.load(run)
    held = model.embed(train).vectors
    monkeypatch.setattr("selftaught.model.inference.IN_MEMORY", 0)
    paged = model.embed(train).vectors
    assert np.array_equal(paged, held) and isinstance(paged.base.base, np.memmap)
