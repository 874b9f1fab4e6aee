"""This module finds the frames of videos, or of folders of numbered images, and makes clips of them."""

import re
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from selftaught.data.batches import Batch, Images
from selftaught.data.companions import masks
from selftaught.data.files import Files, Skipped, find_images, sample_rows
from selftaught.data.formats.videos import frame_names, probe
from selftaught.data.parallel import read_all
from selftaught.data.parts import VIDEO_SUFFIXES, split_frame
from selftaught.data.store import Store
from selftaught.errors import require

FRAMES_A_SECOND = {"images": 5, "clips": 15}


def find_frames(path: str | Path, reads: str = "images") -> Files:
    """Return the images below a folder, and frames of the videos there. Masks and unreadable videos are skipped."""
    files = _without_masks(find_images(path, VIDEO_SUFFIXES))
    is_video = np.array([name.lower().endswith(VIDEO_SUFFIXES) for name in files], bool)
    if not is_video.any():
        return files
    videos = files.take(is_video)
    skipped = list(files.skipped)
    probes = read_all(probe, videos, skipped, "Reading videos")
    each_video = (frame_names(videos.name(row), found, FRAMES_A_SECOND[reads]) for row, found in probes)
    frames = Files.of(files.root, chain.from_iterable(each_video))
    names = np.concatenate([files.names[~is_video], frames.names])
    if not len(names):
        raise files.none_readable(skipped)
    return Files(files.root, names, skipped)


def _without_masks(files: Files) -> Files:
    names = list(files)
    found = masks(files.root, names)
    if not found:
        return files
    skipped = files.skipped + [Skipped(*item) for item in sorted(found.items())]
    return Files.of(files.root, (name for name in names if name not in found), skipped)


class Clips(Images):
    """This source adds a `clip` of five frames to each image.

    Item i + k * len(self) is frame i, and its clip is the five frames around it, at steps of k + 1.
    """

    def __init__(self, store: Store, device: torch.device, rows: np.ndarray, most_gap: int) -> None:
        keys = [_clip_and_place(store.files.name(row)) for row in rows]
        order = sorted(range(len(rows)), key=keys.__getitem__)
        super().__init__(store, device, rows[order])
        self.most_gap = most_gap
        _, clips = np.unique([keys[place][0] for place in order], return_inverse=True)  # (N,) each frame's clip
        self.motion = np.zeros((most_gap, len(self)))  # zero where five frames do not fit
        for gap in range(1, min(most_gap, (len(self) - 1) // 4) + 1):
            change = self.change(self.rows[:-gap], self.rows[gap:])
            # The least of the four changes: two frames that are alike have no order.
            least = np.min([change[step * gap : len(self) - (4 - step) * gap] for step in range(4)], axis=0)
            self.motion[gap - 1, 2 * gap : -2 * gap] = least * (clips[: -4 * gap] == clips[4 * gap :])
        some = sample_rows(len(self) - 1, 1000)
        near, far = (self.change(self.rows[some], np.roll(self.rows, -gap)[some]) for gap in (1, len(self) // 2))
        require(
            self.motion.any() and np.median(near) <= 0.85 * np.median(far),  # or these are unrelated pictures
            f"{store.files.root} has no five frames in a row that move. Give videos, or a folder for each clip.",
        )

    def change(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the mean absolute difference between the store's rows `first` and `second`, pair by pair."""
        stride = max(1, self.store.images.shape[-1] // 32)
        coarse = self.store.images[:, :, ::stride, ::stride]  # (N, C, about 32, about 32)
        blocks = np.array_split(range(len(first)), 1 + len(first) // 1024)
        differences = (coarse[first[block]].astype(np.int16) - coarse[second[block]] for block in blocks)
        return np.concatenate([abs(difference).mean((1, 2, 3)) for difference in differences])

    def __reduce__(self) -> tuple[type, tuple]:
        return Clips, (*self.elsewhere(), self.most_gap)

    def order(self, rng: np.random.Generator) -> np.ndarray:
        """Draw clips in proportion to their motion, up to a cap, so that cuts and shakes do not crowd out the rest."""
        weights = np.minimum(self.motion, np.quantile(self.motion[self.motion > 0], 0.8)).ravel()
        return rng.choice(len(weights), len(self), p=weights / weights.sum())

    def batch(self, items: np.ndarray) -> Batch:
        gaps, middles = np.divmod(items, len(self))
        places = (middles[:, None] + (gaps[:, None] + 1) * np.arange(-2, 3)).clip(0, len(self) - 1)  # (B, 5)
        frames = super().batch(places.ravel())["images"]  # (B * 5, C, S, S)
        return super().batch(middles) | {"clip": frames.unflatten(0, (-1, 5))}


def _clip_and_place(name: str) -> tuple[str, list]:
    """Return a frame's clip, and a key that sorts by number, so that frame9 comes before frame10."""
    file, frame = split_frame(name)
    parts = re.split(r"(\d+)", name.rpartition("/")[2])
    place = [int(part) if number % 2 else part for number, part in enumerate(parts)]
    return file if frame is not None else name.rpartition("/")[0] + "/", place
