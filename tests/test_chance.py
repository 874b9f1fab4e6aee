"""Labels that are a toss of a coin for each source cannot be learned, however its images are related."""

import numpy as np
import pytest
import tifffile
from PIL import Image
from samples import write_image, write_labels, write_video

import selftaught

SOURCES = 32


def tiles(path, views):
    name = write_image(path, np.hstack(views)).name
    return [f"{name}#xywh={32 * number},0,32,32" for number in range(4)]


def frames(path, views):
    name = write_video(path.with_suffix(".mp4"), views, rate=5).name
    return [f"{name}#{number:06}" for number in range(4)]


def pages(path, views):
    for number, view in enumerate(views):  # pages of one size would be the bands of one image
        tifffile.imwrite(path.with_suffix(".tif"), (255 * view[number:]).astype(np.uint8), append=True, metadata=None)
    return [f"{path.name}.tif#page={number + 1}" for number in range(4)]


def turns(path, views):
    changed = views[0], views[0][::-1], views[0][:, ::-1], np.rot90(views[0])
    return [write_image(path.with_name(f"{path.name}-{n}"), view).name for n, view in enumerate(changed)]


def patients(path, views):
    return [write_image(path.with_name(f"{path.name}-{n}"), view).name for n, view in enumerate(views)]


@pytest.mark.parametrize("write", [tiles, frames, pages, turns, patients])
def test_arbitrary_labels_score_as_chance(write, stand_in, tmp_path):
    rng, rows = np.random.default_rng(0), []
    (images := tmp_path / "images").mkdir()
    for source in range(SOURCES):
        tint = rng.integers(40, 216, 3)  # which all of a source's images share, and a model could remember
        coarse = (tint + rng.integers(-16, 16, (4, 4, 4, 3))).astype(np.uint8)
        views = [np.asarray(Image.fromarray(each).resize((32, 32))) / 255 for each in coarse]
        rows += [(name, "ab"[source % 2], source) for name in write(images / str(source), views)]
    width = 3 if write is patients else 2
    sheet = write_labels(
        tmp_path / "labels.csv", [row[:width] for row in rows], ("path", "label", "patient_id")[:width]
    )
    done = selftaught.fit(images, sheet, tmp_path / "run", size=28, tile=32, device="cpu")
    assert done.labels == 4 * SOURCES and done.accuracy_error > 0.05
    assert abs(done.score - 0.5) < 2 * done.accuracy_error
