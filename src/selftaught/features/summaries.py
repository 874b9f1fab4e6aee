"""Choosing what an adapter takes from a backbone: its stages, and the words that describe patches."""

import hashlib

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.data.files import Files
from selftaught.data.vectors import VectorCache
from selftaught.model import Model
from selftaught.nets.adapter import Adapter, patches_of
from selftaught.nets.stages import output_and_maps

WORDS = 384  # cluster centres of patches, at each of two stages
WORD_IMAGES = 48  # that they are learned from
PATCHES = 256  # of each of those, at most


def with_words(model: Model, files: Files) -> Model:
    """Return `model` with an adapter whose words are learned from these images, and whose projection is still blank.

    The stages are at a third of the depth and beyond. Early ones carry texture, which suits images unlike web photos.
    """
    with torch.no_grad():
        shape = model.architecture.channels, *model.preprocessing.input_shape
        output, maps = output_and_maps(model.eval().backbone, torch.zeros(1, *shape, device=model.device))
    stages, word_stages = ([*{-(-len(maps) * n // 6) - 1: 0 for n in sixths}] for sixths in ((2, 3, 4, 5, 6), (3, 5)))
    channels = [maps[stage].shape[1] for stage in stages]
    bands = 0 if shape[0] in (1, 3) else shape[0]
    adapter = Adapter(output.shape[1], stages, channels, word_stages, WORDS, bands, voters=[1])

    buffers = [adapter.get_buffer(f"{name}{stage}") for stage in word_stages for name in ("centre", "words")]
    sizes = [buffer.numel() for buffer in buffers]
    learned = np.empty((1, sum(sizes)), np.float32)
    cache = VectorCache({f"{key} words": sum(sizes)} if (key := model.cache_key()) else {})
    images = [hashlib.sha256("".join(files.hashes()).encode()).hexdigest()]
    if not (key and cache.fill(learned, images).all()):
        patches = _sample_patches(model, files, word_stages, [maps[stage].shape[1:] for stage in word_stages])
        learned[0] = torch.cat([part.flatten() for each in patches for part in _cluster(each)]).numpy()
        cache.add(learned, images)
    for buffer, values in zip(buffers, torch.from_numpy(learned[0]).split(sizes), strict=True):
        buffer.copy_(values.view_as(buffer))
    return model.with_adapter(adapter)


def _sample_patches(model: Model, files: Files, stages: list[int], shapes: list[torch.Size]) -> list[Tensor]:
    """Return, for each of the stages, some patches (patches, channels) of the images."""
    generator = torch.Generator().manual_seed(0)
    places = [torch.randperm(height * width, generator=generator)[:PATCHES] for _, height, width in shapes]
    widths = [len(chosen) * shape[0] for chosen, shape in zip(places, shapes, strict=True)]

    def take(x: Tensor) -> Tensor:
        _, maps = model.output_and_maps(model.prepare(x), stages, model.narrow)
        taken = (patches_of(each)[:, chosen.to(x.device)] for each, chosen in zip(maps, places, strict=True))
        return torch.cat([patches.flatten(1) for patches in taken], dim=1)

    found = torch.from_numpy(model.apply_to(files, take, sum(widths)).require_some().vectors)
    return [part.reshape(-1, shape[0]) for part, shape in zip(found.split(widths, dim=1), shapes, strict=True)]


def _cluster(patches: Tensor) -> tuple[Tensor, Tensor]:
    """Return the patches' mean (channels,), and the centres (WORDS, channels) of spherical k-means around it."""
    centre = patches.mean(0)
    directions = F.normalize(patches - centre)
    first = torch.randperm(max(len(patches), WORDS), generator=torch.Generator().manual_seed(0))[:WORDS]
    words = directions[first % len(patches)]
    for _ in range(6):
        nearest = (directions @ words.T).argmax(1)
        words = F.normalize((1e-3 * words).index_add_(0, nearest, directions))  # a word without patches stays
    return centre, words
