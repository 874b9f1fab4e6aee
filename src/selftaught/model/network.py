"""A backbone with its preprocessing, and the heads on top of it."""

import copy
import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from selftaught.convolution import quick_convolutions
from selftaught.data.files import Files
from selftaught.data.inputs import ImagePaths, as_files
from selftaught.data.parts import split_tile
from selftaught.data.pixels import Pixels, Shape
from selftaught.data.survey import typical_side
from selftaught.data.tiling import in_tiles
from selftaught.devices import best_precision, tuned
from selftaught.errors import UserError, needing_memory, require, unknown
from selftaught.model.answers import ANSWERS, Embeddings
from selftaught.model.inference import collect, table
from selftaught.nets.adapter import Adapter
from selftaught.nets.backbones import OWN, Architecture, output_width, patch_size, undisturbed
from selftaught.nets.familiarity import Familiarity
from selftaught.nets.heads import Head
from selftaught.nets.narrow import in_bf16
from selftaught.nets.norms import BatchNorm
from selftaught.nets.readouts import OneClass, Readout
from selftaught.nets.stages import feature_maps, grid_for, output_and_maps, pooled
from selftaught.views import resize, unit_range
from selftaught.views.filters import gradients

CACHED_FROM = 10**6  # parameters; a smaller backbone is quicker than looking its features up
PRECISIONS = ("fp32", "bf16")
AT_ONCE = 4096  # images whose summaries are held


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
    shape: Shape | None = None  # in place of the square, for an encoder that is adapted to elongated images

    @property
    def input_shape(self) -> Shape:
        return self.shape or (self.size, self.size)


class Model(nn.Module):
    """A model is a backbone with its preprocessing, and perhaps an adapter or a head, and a classifier.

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
        self.adapter: Adapter | None = None
        self.layer: int | None = None  # the stage that gives the features, if it is not the backbone's output
        self.pretrained_by: str | None = None  # the method
        self.tile: int | None = None  # the side that larger images were cut to; `embed` keeps to it
        self.domain = "photo"  # of the images that it learned from; later training keeps to it
        self.precision = "fp32"  # with "bf16", files pass through the backbone in that type, where the device has it
        self.labelled: frozenset[str] = frozenset()  # hashes of the files whose labels it, or its teacher, has seen

    def _replace_head(self, head: Head) -> None:
        """Put `head` on the backbone, and drop the classifier, which read the old one."""
        self.head = head
        self.classifier: nn.Module = nn.Identity()
        self.readout: Readout | None = None  # turns the classifier's scores into answers
        self.familiarity: Familiarity | None = None

    @property
    def classes(self) -> tuple[str, ...]:
        """These are the classes of a model that gives each image one. Any other model has none."""
        return self.readout.names if isinstance(self.readout, OneClass) else ()

    def forward(self, x: Tensor) -> Tensor:
        return self.read(self.prepare(x).contiguous(memory_format=torch.channels_last))

    def prepare(self, x: Tensor) -> Tensor:
        """Turn images from 0 to 1 into the backbone's input."""
        x = x.to(self.device)
        x = resize(x, self.preprocessing.shape) if self.preprocessing.shape else x
        x = (x - self.mean) / self.std
        return gradients(x) if self.preprocessing.edges else x

    def read(self, x: Tensor) -> Tensor:
        """Return the features (B, width) of images that have been through `prepare`."""
        return self._adapted(self._summary(x))

    def _adapted(self, summaries: Tensor) -> Tensor:
        return self.adapter(summaries) if self.adapter else summaries

    @property
    def plain_width(self) -> int:
        """A summary begins with so many numbers of the backbone's own output."""
        return self.adapter.parts[0] if self.adapter else self.width

    def _summary(self, x: Tensor, narrow: bool = False) -> Tensor:
        """Return the part of `read` that the feature cache keeps: all that needs the backbone."""
        if self.adapter:
            return self.adapter.summarise(x, *self.output_and_maps(x, self.adapter.stages, narrow))
        with in_bf16(x.device) if narrow else nullcontext():
            features = pooled(feature_maps(self.backbone, x, self.layer)[-1]) if self.layer else self.backbone(x)
        return features.float() if narrow else features

    def output_and_maps(self, x: Tensor, stages: list[int], narrow: bool) -> tuple[Tensor, list[Tensor]]:
        """Return the backbone's output and the maps of these stages, for prepared images. `narrow` runs it in bf16."""
        with in_bf16(x.device) if narrow else nullcontext():
            output, maps = output_and_maps(self.backbone, x, stages)
        return output.float(), [each.float() for each in maps]

    @property
    def narrow(self) -> bool:
        """This tells whether files pass through the backbone in bf16. Calling the model on tensors never does."""
        return self.precision == "bf16" == best_precision(self.device)

    def with_adapter(self, adapter: Adapter | None) -> "Model":
        """Return a model that shares this one's backbone, under that adapter or none, without head or classifier."""
        model = copy.copy(self)
        model._modules = dict(self._modules)
        model._set_adapter(adapter)
        return model

    def _set_adapter(self, adapter: Adapter | None) -> None:
        self.adapter = adapter.to(self.device) if adapter else None
        self.width = sum(adapter.voters) if adapter else self._width_at(self.preprocessing.size)
        self._replace_head(Head(self.width))

    def _drop_adapter(self) -> None:
        """Go back to the plain backbone on square images, which is what training and `--layer` work on."""
        self.preprocessing = replace(self.preprocessing, shape=None)
        self.precision = "fp32"
        if self.adapter:
            self._set_adapter(None)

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
        self._drop_adapter()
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
        """Keep the head's first `layers`, and no adapter or classifier."""
        self._drop_adapter()
        have = len(self.head)
        require(layers <= have, f"head_layer is {layers}, but this model's head has only {have} layers.")
        kept = Head(self.width, self.head.layers[:layers])
        kept.load_state_dict(self.head.state_dict(), strict=False)  # the later layers are left over
        self._replace_head(kept.to(self.device).eval())

    def set_classes(self, classes: Sequence[str], weight: Tensor | None = None, bias: Tensor | None = None) -> None:
        """Put a linear classifier on the head. It starts at zero unless it is given."""
        self.set_readout(OneClass(tuple(classes)), weight, bias)

    def set_readout(self, readout: Readout, weight: Tensor | None = None, bias: Tensor | None = None) -> None:
        """Put a linear layer on the head, with a score for each of the readout's names."""
        self.readout = readout
        outputs = len(readout.names)
        self.classifier = nn.Linear(self.head.width, outputs, device="meta")
        weight = torch.zeros(outputs, self.head.width) if weight is None else weight.contiguous()
        bias = torch.zeros(outputs) if bias is None else bias
        self.classifier.load_state_dict({"weight": weight.to(self.device), "bias": bias.to(self.device)}, assign=True)

    def backbone_parameters(self) -> int:
        """Count the backbone's parameters."""
        return sum(parameter.numel() for parameter in self.backbone.parameters())

    def note_labelled(self, files: Files) -> None:
        """Remember that the model has seen these files' labels, so that it is never scored on them.

        It also answers for images as these were labelled: in tiles of their size, or whole.
        """
        sides = [max(box[2:]) for name in files if (box := split_tile(name)[1])]
        if sides or (self.tile and typical_side(files) > self.tile):
            self.tile = max(sides, default=None)
        self.labelled = self.labelled | {digest for digest in files.hashes() if digest}

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def place(self, device: torch.device) -> "Model":
        """Move the model to `device`, in the channels-last layout."""
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def set_size(self, size: int) -> None:
        """Change the side that images are resized to, if the backbone can read it."""
        kept = not self.adapter or size == self.preprocessing.size
        require(kept, f"This model is adapted to images of {self.preprocessing.size} px. Leave --size out.")
        self._width_at(size)
        if size != self.preprocessing.size:  # at another size, every image would look new
            self.familiarity = None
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
        return self._for_each(images, tile, self.vectors)

    @torch.no_grad()
    def predict(self, images: ImagePaths, *, tile: int | None = None) -> Any:
        """Answer for a folder, a file or a list of files. `tile` is as in `embed`.

        A classifier returns `Predictions`; a model of several labels, `LabelProbabilities`; of a number, `Estimates`.
        """
        if not self.readout:
            raise UserError("This model has no classes. Make a classifier of it with finetune or fit.")
        width = len(self.readout.names) + bool(self.familiarity)
        found = self._for_each(images, tile, lambda files: self._from_summaries(files, self._scores, width))
        arrays = {name: each.numpy() for name, each in self._answers(torch.from_numpy(found.vectors)).items()}
        return ANSWERS[self.readout.task](found.files, self.readout.names, **arrays)

    def outputs(self, x: Tensor) -> dict[str, Tensor]:
        """Return, by name, all that `embed` and `predict` give for images from 0 to 1."""
        summaries = self._summary(self.prepare(x))
        answers = self._answers(self._scores(summaries)) if self.readout else {}
        return answers | {"embeddings": self._adapted(summaries)}

    def _for_each(self, images: ImagePaths, tile: int | None, compute: Callable[[Files], Embeddings]) -> Embeddings:
        files = as_files(images)
        tile = self.tile if tile is None else tile
        if tile and not any(split_tile(name)[1] for name in files):
            files = in_tiles(files, tile)
        found = compute(files)
        is_list = not isinstance(images, str | Path | Files)  # its answers must line up with its items
        return found.require_all(files) if is_list else found.require_some()

    def _scores(self, summaries: Tensor) -> Tensor:
        """Return the classifier's scores (B, names) and, if the model can tell, a column of 1 for unfamiliar images."""
        scores = self.classifier(self.head(self._adapted(summaries)))
        if not self.familiarity:
            return scores
        return torch.cat([scores, self.familiarity(summaries[:, : self.plain_width])[:, None].to(scores)], dim=1)

    def _answers(self, scores: Tensor) -> dict[str, Tensor]:
        assert self.readout
        answers = self.readout(scores[:, : len(self.readout.names)])
        return answers | ({"unfamiliar": scores[:, -1] > 0} if self.familiarity else {})

    def cache_key(self) -> str | None:
        """Return what tells this backbone and its preprocessing from all others, or None if it is not to be cached."""
        if self.architecture.name == OWN or self.backbone_parameters() < CACHED_FROM:  # the user's code may change
            return None
        return f"{weights_digest(self.backbone)} {self.architecture} {self.preprocessing} {self.layer} {self.narrow}"

    def summaries(
        self, files: Files, name: str = "", change: Callable[[Tensor], Tensor] | None = None, key: str | None = None
    ) -> Embeddings:
        """Return the adapter's summaries of these files, or else their features, through the feature cache.

        `change` alters the images first, and `name` tells it from others. `key` spares computing `cache_key` again.
        """
        key = key or self.cache_key()
        blocks = {f"{key} {name}": self.plain_width}
        if self.adapter:  # its summary begins with the plain backbone's features, which others may want
            blocks[f"{key} {name} {weights_digest(self.adapter, 'words', 'centre')}"] = sum(self.adapter.parts[1:])

        summary = (lambda x: self.summary_of(change(x))) if change else self.summary_of
        return self.apply_to(files, summary, sum(blocks.values()), blocks if key else None)

    def summary_of(self, x: Tensor) -> Tensor:
        """Return what the feature cache keeps of images from 0 to 1, in the model's own precision."""
        return self._summary(self.prepare(x).contiguous(memory_format=torch.channels_last), self.narrow)

    def vectors(self, files: Files) -> Embeddings:
        """Return the features of those of the files that can be read, through the feature cache."""
        return self._from_summaries(files, self.adapter, self.width) if self.adapter else self.summaries(files)

    def _from_summaries(self, files: Files, function: Callable[[Tensor], Tensor], width: int) -> Embeddings:
        """Collect the `width` numbers that `function` makes of each summary. As those are wide, it goes in parts."""
        key = self.cache_key()
        vectors = table(len(files), width)
        names, skipped = [files.names[:0]], list(files.skipped)
        for start in range(0, len(files), AT_ONCE):
            part = self.summaries(Files(files.root, files.names[start : start + AT_ONCE]), key=key)
            done = sum(map(len, names))
            vectors[done : done + len(part.files)] = self.features([torch.from_numpy(part.vectors)], function)
            names.append(part.files.names)
            skipped += part.skipped
        return Embeddings(Files(files.root, np.concatenate(names), skipped), vectors[: sum(map(len, names))])

    def apply_to(
        self, images: ImagePaths, function: Callable[[Tensor], Tensor], width: int, cached: dict[str, int] | None = None
    ) -> Embeddings:
        """Read each image as this model does, and collect the `width` numbers that `function` gives for it.

        With `cached`, the keys and widths of the blocks of those numbers, they go through the feature cache.
        """
        read = partial(self.preprocessing.pixels.read, side=self.preprocessing.input_shape)
        return collect(
            as_files(images), read, lambda x: self.features([x], function), self.batch_size(), width, cached or {}
        )

    @torch.no_grad()
    def features(self, batches: Iterable[Tensor], function: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Return the features of `batches`, or what `function` gives, on the CPU. It runs in eval mode."""
        self.eval()
        with needing_memory(), tuned(self.device), quick_convolutions(self):
            return torch.cat(
                [(self if function is None else function)(unit_range(batch.to(self.device))).cpu() for batch in batches]
            )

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

    def _width_at(self, side: int) -> int:
        name, channels = self.architecture.name, self.architecture.channels
        require(side % patch_size(name) == 0, f"{name} needs a --size that is a multiple of {patch_size(name)}.")
        try:
            return output_width(self.backbone, channels, side)
        except (AssertionError, RuntimeError, ValueError) as error:
            problem = f"The backbone ({name}) cannot read {channels}-channel images of {side} px: {error}"
            raise UserError(f"{problem}. Change --size or --backbone.") from error


def checked_precision(name: str) -> str:
    """Return the name of a type that a frozen backbone can run in, or refuse it."""
    if name not in PRECISIONS:
        raise unknown("precision for a frozen encoder", name, PRECISIONS)
    return name


def weights_digest(model: nn.Module, *prefixes: str) -> str:
    """Return a digest that changes with any weight or buffer, or with any whose name has one of these prefixes."""
    digest = hashlib.sha256()
    for name, tensor in model.state_dict().items():
        if name.startswith(prefixes or ""):
            digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()
