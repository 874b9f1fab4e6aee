"""Where training starts: the backbone, its weights, the working size, and the images in the store."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from selftaught.console import say
from selftaught.data.files import Files, report_skipped
from selftaught.data.shards.index import Shards
from selftaught.data.store import Store, open_store
from selftaught.data.survey import typical_side
from selftaught.data.tiling import in_tiles
from selftaught.errors import require, unknown
from selftaught.evaluation.duplicates import fingerprints, has_copy
from selftaught.method.base import Method, Origin
from selftaught.model import Model
from selftaught.model.folder import load_images_model, read_weights
from selftaught.model.registry import backbone_name, new_model, working_size
from selftaught.nets.backbones import OWN, public_config
from selftaught.workflows.request import Flags
from selftaught.workflows.runs import Run

DEFAULT_BACKBONE = "resnet18"


@dataclass(frozen=True)
class Start:
    model: Model
    weights: str  # "random", "public" or a path
    store: Store
    rows: np.ndarray  # of the store that training may see
    shards: Shards | None = None  # that training streams; the store then holds a sample of them

    @property
    def origin(self) -> Origin:
        return "random" if self.weights == "random" else "trained"


def start_from(
    run: Run,
    files: Files,
    flags: Flags,
    backbone: str | nn.Module | None,
    method: type[Method],
    device: torch.device,
    test: Files | None = None,
    teacher: Model | None = None,
) -> Start:
    """Copies of `test` images are kept out of training. A student reads images as its `teacher` does."""
    backbone = backbone if isinstance(backbone, nn.Module) else flags.backbone
    named = flags.weights in (None, "public", "random")
    if not named and not Path(str(flags.weights)).exists():
        raise unknown("weights", str(flags.weights), ("public", "random", "the path of a run or a safetensors file"))
    earlier = None if named or Path(str(flags.weights)).is_file() else _earlier_run(flags, backbone, teacher)
    reader = earlier or teacher  # whose way of reading images this model keeps
    pixels, tile = reader.preprocessing.pixels if reader else None, flags.tile or (reader.tile if reader else None)
    same_bands = not pixels or flags.band_numbers in (None, pixels.bands)
    require(same_bands, "The model that this one starts or learns from reads other bands. Leave --bands out.")
    files = in_tiles(files, tile)
    side = typical_side(files)

    if earlier:
        weights, size = str(flags.weights), earlier.preprocessing.size
    else:
        backbone = (method.default_backbone(side) or DEFAULT_BACKBONE) if backbone is None else backbone
        name = backbone_name(backbone)
        has_public = bool(public_config(name))
        weights = flags.weights or ("public" if method.public_start and has_public else "random")
        require(has_public or weights != "public", f"The backbone {name} has no public weights. Use --weights random.")
        size = flags.size or run.choose("size", lambda: working_size(name, side, weights != "random", largest(device)))
    if side > 16 * size:
        say(f"Images of about {side:,} px shrink to {size}. To keep their detail, use --tile {2 * size}.")
    stored = stored_side(max(size, teacher.preprocessing.size if teacher else 0), side)
    store = open_store(files, stored, pixels, flags.band_numbers)
    rows = _usable_rows(run, store, test and in_tiles(test, tile))

    if (model := earlier) is None:
        mean, std = run.choose("statistics", lambda: store.statistics(rows))
        assert backbone is not None
        model = new_model(backbone, weights == "public", size, store.pixels, (tuple(mean), tuple(std)), flags.seed)
        if not named:
            read_weights(model.backbone.get_submodule("module") if name == OWN else model.backbone, Path(weights))
    if not named:
        run.expect_content("starting weights", weights_digest(model))
    model.domain, model.tile = flags.domain or (teacher or model).domain, tile
    return Start(model.place(device), weights, store, rows)


def _earlier_run(flags: Flags, backbone: str | nn.Module | None, teacher: Model | None) -> Model:
    model = load_images_model(str(flags.weights), backbone=backbone, device="cpu")
    name = model.architecture.name
    require(
        backbone is None or backbone_name(backbone) == name, f"{flags.weights} holds a {name}. Leave --backbone out."
    )
    alike = not teacher or teacher.preprocessing.pixels == model.preprocessing.pixels
    require(alike, f"{flags.weights} and the teacher read different bands or ranges of values. Leave --weights out.")
    model.set_size(flags.size or model.preprocessing.size)
    model.cut_head(0)
    return model


def _usable_rows(run: Run, store: Store, test: Files | None) -> np.ndarray:
    report_skipped(store.files.skipped)
    # By content and in any order, since moving a file to another class folder only changes its label.
    run.expect_content("images", hashlib.sha256(np.sort(store.hashes).tobytes()).hexdigest())
    copies = store.hashes[copies_of_test(store, test, "unlabelled")]
    kept_out = np.array(run.choose("kept_out", copies.tolist), np.int64)
    seen = len(np.setdiff1d(copies, kept_out))
    require(not seen, f"The run in {run.folder} has trained on {seen:,} of these test images. Choose a new --out.")
    rows = np.flatnonzero(~np.isin(store.hashes, kept_out))
    require(
        len(rows) > 1, f"Only {len(rows)} of the images in {store.files.root} can be used; training needs at least two."
    )
    return rows


def origin_of(name: object, model: Model) -> Origin:
    """Of a model that is about to be fine-tuned. Only pretraining leaves a projection head."""
    adapted = len(model.head) or (model.pretrained_by and not model.classes)
    return "random" if str(name).startswith("random:") else "adapted" if adapted else "trained"


def largest(device: torch.device) -> int:
    """The largest working size that is chosen unasked."""
    return 128 if device.type == "cpu" else 224


def stored_side(size: int, side: int) -> int:
    """Small images are stored as they are, and enlarged by the crop."""
    return max(8, min(size, side))


def store_like(store: Store, files: Files) -> Store:
    return open_store(files, store.images.shape[-1], store.pixels)


def copies_of_test(store: Store, test: Files | None, kind: str) -> np.ndarray:
    """Which rows show a test image, whatever their files are called."""
    if test is None:
        return np.zeros(len(store), bool)
    return keep_out(has_copy(fingerprints(store.images), fingerprints(store_like(store, test).images)), kind)


def keep_out(copies: np.ndarray, kind: str) -> np.ndarray:
    require(not copies.all(), f"Every {kind} image is also a test image. Test on other images.")
    if copies.any():
        say(f"Copies of test images among the {kind} ones, kept out of training: {copies.sum():,}.")
    return copies


def weights_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()
