"""A backbone with its preprocessing, and the heads on top of it."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path, PurePath

import numpy as np
import torch
from torch import Tensor, nn

from selftaught.convolution import quick_convolutions
from selftaught.data.cache import cache_folder
from selftaught.data.files import Files, Skipped, find_images
from selftaught.data.parallel import read_all
from selftaught.data.parts import split_tile
from selftaught.data.pixels import Pixels
from selftaught.data.tiling import in_tiles
from selftaught.devices import tuned
from selftaught.errors import UserError, needing_memory, require
from selftaught.nets.backbones import Architecture, output_width, patch_size, undisturbed
from selftaught.nets.heads import Head
from selftaught.nets.norms import BatchNorm
from selftaught.nets.stages import feature_maps, grid_for, pooled
from selftaught.views import unit_range
from selftaught.views.filters import gradients

IN_MEMORY = 2**27  # bytes of embeddings
ImagePaths = str | Path | Iterable[str | Path] | Files


@dataclass(frozen=True)
class Preprocessing:
    """These steps turn a file into a backbone's input.

    It is read by `pixels` and resized whole to size x size (bicubic). Then `mean` is subtracted, and the rest is
    divided by `std`.
    """

    size: int
    pixels: Pixels
    mean: tuple[float, ...]
    std: tuple[float, ...]
    edges: bool = False  # then take Sobel's gradients


@dataclass(frozen=True)
class Embeddings:
    """Embeddings hold one vector for each image that could be read, in the order of `paths`."""

    files: Files  # those that were read; `files.skipped` has the others
    vectors: np.ndarray  # (N, width), float32

    @property
    def paths(self) -> list[str]:
        return list(self.files)

    @property
    def skipped(self) -> list[Skipped]:
        return self.files.skipped

    def require_some(self) -> "Embeddings":
        """Return these embeddings, or raise an error if no image could be read."""
        if not len(self.files):
            raise self.files.none_readable(self.skipped)
        return self


@dataclass(frozen=True)
class Predictions:
    """Predictions hold each class's probability for each image that could be read, in the order of `paths`."""

    files: Files
    classes: tuple[str, ...]
    probabilities: np.ndarray  # (N, classes)

    @property
    def paths(self) -> list[str]:
        return list(self.files)

    @property
    def labels(self) -> list[str]:
        """This is the likeliest class of each image."""
        return [self.classes[number] for number in self.probabilities.argmax(1)]

    @property
    def confidences(self) -> np.ndarray:
        """This is the probability of each image's likeliest class."""
        return self.probabilities.max(1)


class Model(nn.Module):
    """A model is a backbone with its preprocessing, and perhaps a head and a classifier.

    Called on images (B, C, H, W) from 0 to 1, it returns their features (B, width).
    """

    mean: Tensor
    std: Tensor

    def __init__(self, architecture: Architecture, preprocessing: Preprocessing, backbone: nn.Module) -> None:
        super().__init__()
        self.architecture, self.preprocessing, self.backbone = architecture, preprocessing, backbone
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(getattr(preprocessing, name))[:, None, None], persistent=False)
        self.width = self._width_at(preprocessing.size)
        self._replace_head(Head(self.width))
        self.layer: int | None = None  # the stage that gives the features, if it is not the backbone's output
        self.pretrained_by: str | None = None  # the method
        self.tile: int | None = None  # the side that larger images were cut to; `embed` keeps to it
        self.domain = "photo"  # of the images that it learned from; later training keeps to it
        self.labelled: frozenset[str] = frozenset()  # hashes of the files whose labels it, or its teacher, has seen

    def _replace_head(self, head: Head) -> None:
        """Put `head` on the backbone, and drop the classifier, which read the old one."""
        self.head = head
        self.classes: tuple[str, ...] = ()
        self.classifier: nn.Module = nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.read(self.prepare(x).contiguous(memory_format=torch.channels_last))

    def prepare(self, x: Tensor) -> Tensor:
        """Turn images from 0 to 1 into the backbone's input."""
        x = (x - self.mean) / self.std
        return gradients(x) if self.preprocessing.edges else x

    def read(self, x: Tensor) -> Tensor:
        """Return the features (B, width) of images that have been through `prepare`."""
        return pooled(feature_maps(self.backbone, x, self.layer)[-1]) if self.layer else self.backbone(x)

    def maps(self, x: Tensor) -> list[Tensor]:
        """Return the feature map after each stage of the backbone."""
        return feature_maps(self.backbone, self.prepare(x).contiguous(memory_format=torch.channels_last))

    def map_shapes(self, side: int) -> list[tuple[int, int]]:
        """Return the channels and the side of each feature map, for images of `side` pixels."""
        with undisturbed(self.backbone):
            maps = self.maps(torch.zeros(1, self.architecture.channels, side, side, device=self.device))
        return [(features.shape[1], features.shape[2]) for features in maps]

    def cut_at(self, layer: int) -> None:
        """Take the features from this stage, counted from 1. The heads, which read the last stage, are dropped."""
        shapes = self.map_shapes(self.preprocessing.size)
        require(0 < layer <= len(shapes), f"--layer must be from 1 to {len(shapes)} for this backbone, but is {layer}.")
        channels, side = shapes[layer - 1]
        self.layer = layer
        self.width = channels * grid_for(channels, side) ** 2
        self._replace_head(Head(self.width))

    def logits(self, x: Tensor) -> Tensor:
        """Return the class scores, or the head's output if the model has no classes."""
        return self.classifier(self.head(self(x)))

    def cut_head(self, layers: int) -> None:
        """Keep the head's first `layers`, and no classifier."""
        have = len(self.head)
        require(layers <= have, f"head_layer is {layers}, but this model's head has only {have} layers.")
        kept = Head(self.width, self.head.layers[:layers])
        kept.load_state_dict(self.head.state_dict(), strict=False)  # the later layers are left over
        self._replace_head(kept.to(self.device).eval())

    def set_classes(self, classes: Sequence[str], weight: Tensor | None = None, bias: Tensor | None = None) -> None:
        """Put a linear classifier on the head. It starts at zero unless it is given."""
        self.classes = tuple(classes)
        self.tile = None  # it answers for images as they were labelled
        self.classifier = nn.Linear(self.head.width, len(classes), device="meta")
        weight = torch.zeros(len(classes), self.head.width) if weight is None else weight.contiguous()
        bias = torch.zeros(len(classes)) if bias is None else bias
        self.classifier.load_state_dict({"weight": weight.to(self.device), "bias": bias.to(self.device)}, assign=True)

    def backbone_parameters(self) -> int:
        """Count the backbone's parameters."""
        return sum(parameter.numel() for parameter in self.backbone.parameters())

    def note_labelled(self, files: Files) -> None:
        """Remember that the model has seen these files' labels, so that it is never scored on them."""
        self.labelled = self.labelled | {digest for digest in files.hashes() if digest}

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def place(self, device: torch.device) -> "Model":
        """Move the model to `device`, in the channels-last layout."""
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def set_size(self, size: int) -> None:
        """Change the side that images are resized to, if the backbone can read it."""
        self._width_at(size)
        self.preprocessing = replace(self.preprocessing, size=size)

    def side_at(self, scale: float) -> int:
        """Return the side nearest to this share of the working size that the backbone can read."""
        patch, size = patch_size(self.architecture.name), self.preprocessing.size
        side = min(size, patch * max(round(size * scale / patch), math.ceil(8 / patch)))
        try:
            return side if side == size or self._width_at(side) == self.width else size
        except UserError:
            return size

    def embed(self, images: ImagePaths, *, tile: int | None = None) -> Embeddings:
        """Return the features of a folder, a file or a list of files.

        Images larger than `tile` pixels are cut into tiles, each with a row of its own. The default is the tile that
        the model was trained with, if any, and 0 keeps images whole. A list that already names tiles is not cut.
        """
        files = as_files(images)
        tile = self.tile if tile is None else tile
        if tile and not any(split_tile(name)[1] for name in files):
            files = in_tiles(files, tile)
        return self.apply_to(files, self.forward, self.width).require_some()

    def predict(self, images: ImagePaths) -> Predictions:
        """Classify a folder, a file or a list of files."""
        require(self.classes, "This model has no classes. Make a classifier of it with finetune or fit.")
        found = self.apply_to(images, lambda x: self.logits(x).softmax(1), len(self.classes)).require_some()
        return Predictions(found.files, self.classes, found.vectors)

    def apply_to(self, images: ImagePaths, function: Callable[[Tensor], Tensor], width: int) -> Embeddings:
        """Read each image as this model does, and collect the `width` numbers that `function` gives for it."""
        files = as_files(images)
        skipped = list(files.skipped)
        vectors = _table(len(files), width)
        read = np.zeros(len(files), bool)
        done = 0
        for rows, batch in self._read(files, skipped):
            vectors[done : done + len(rows)] = self.features([batch], function).numpy()
            read[rows] = True
            done += len(rows)
        return Embeddings(Files(files.root, files.names[read], skipped), vectors[:done])

    @torch.no_grad()
    def features(self, batches: Iterable[Tensor], function: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Return the features of `batches`, or what `function` gives, on the CPU. It runs in fp32 and eval mode."""
        self.eval()
        with needing_memory(), tuned(self.device), quick_convolutions(self):
            return torch.cat([(function or self)(unit_range(batch.to(self.device))).cpu() for batch in batches])

    @torch.no_grad()
    def calibrate(self, batches: Iterable[Tensor]) -> Tensor:
        """Measure batch norm's statistics afresh on whole images, and return the features seen on the way.

        Training leaves the statistics of small, distorted views, which can cost tens of points on whole images.
        """
        norms = {module: module.momentum for module in self.eval().modules() if isinstance(module, BatchNorm)}
        for norm in norms:
            norm.reset_running_stats()
            norm.train().momentum = None  # a plain mean over the batches
        seen = []
        for batch in batches:
            seen.append(self(batch))
            self.head(seen[-1])
        for norm, momentum in norms.items():
            norm.eval().momentum = momentum
        return torch.cat(seen).cpu()

    def batch_size(self) -> int:
        """Return a batch size for inference: small enough to stay in a CPU's cache, large enough to fill a GPU."""
        pixels = 2**19 if self.device.type == "cpu" else 2**23
        return min(1024, max(4, pixels // self.preprocessing.size**2))

    def _read(self, files: Files, skipped: list[Skipped]) -> Iterator[tuple[list[int], Tensor]]:
        read = partial(self.preprocessing.pixels.read, side=self.preprocessing.size)
        stream = read_all(read, files, skipped, "Reading images", chunk=min(256, self.batch_size()))
        while batch := list(islice(stream, self.batch_size())):
            yield [row for row, _ in batch], torch.from_numpy(np.stack([image for _, (image, _) in batch]))

    def _width_at(self, side: int) -> int:
        name, channels = self.architecture.name, self.architecture.channels
        require(side % patch_size(name) == 0, f"{name} needs a --size that is a multiple of {patch_size(name)}.")
        try:
            return output_width(self.backbone, channels, side)
        except (AssertionError, RuntimeError, ValueError) as error:
            problem = f"The backbone ({name}) cannot read {channels}-channel images of {side} px: {error}"
            raise UserError(f"{problem}. Change --size or --backbone.") from error


def _table(rows: int, width: int) -> np.ndarray:
    """Return an empty array of vectors. A large one lies in a nameless file, so that the system can page it out."""
    if 4 * rows * width < IN_MEMORY:
        return np.empty((rows, width), np.float32)
    cache_folder().mkdir(parents=True, exist_ok=True)
    fits = 4 * rows * width < shutil.disk_usage(cache_folder()).free
    require(fits, f"{rows:,} vectors do not fit in {cache_folder()}. Set SELFTAUGHT_CACHE to a larger disk.")
    with tempfile.TemporaryFile(dir=cache_folder()) as file:
        return np.asarray(np.memmap(file, np.float32, "w+", shape=(rows, width)))


def as_files(images: ImagePaths) -> Files:
    """Return the image files that a folder, a file or a list of paths stands for."""
    if isinstance(images, Files):
        return images
    if isinstance(images, str | Path):
        return find_images(images)
    paths = list(images) if isinstance(images, Iterable) else [images]
    require(paths, "The list of images is empty.")
    require(
        all(isinstance(path, str | PurePath) for path in paths),
        "Give the path of a folder or a file, or a list of paths. For pixels in memory, call the model on a tensor of "
        "the shape (batch, channels, size, size), from 0 to 1.",
    )
    return Files.of(Path(), map(str, paths))
