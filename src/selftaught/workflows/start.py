"""Where training starts: the backbone, its weights, the working size, and the images in the store."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from selftaught.console import warn
from selftaught.data.files import Files, Skipped
from selftaught.data.store import Store, open_store
from selftaught.data.survey import typical_side
from selftaught.errors import require, unknown
from selftaught.model import Model, load
from selftaught.model.folder import read_weights
from selftaught.model.starts import backbone_name, new_model, working_size
from selftaught.nets.backbones import OWN, public_config
from selftaught.nets.heads import Head
from selftaught.workflows.request import Flags
from selftaught.workflows.runs import Run

DEFAULT_BACKBONE = "resnet18"


@dataclass(frozen=True)
class Start:
    model: Model
    store: Store
    weights: str  # "random", "public" or a path

    @property
    def pretrained(self) -> bool:
        return self.weights != "random"


def start_from(
    run: Run, files: Files, flags: Flags, backbone: str | nn.Module | None, prefer_public: bool, device: torch.device
) -> Start:
    weights, side = flags.weights, typical_side(files)
    if weights not in (None, "public", "random") and not Path(str(weights)).exists():
        raise unknown("weights", str(weights), ("public", "random", "the path of a run or a safetensors file"))
    if weights and weights not in ("public", "random") and Path(weights).is_dir():
        model = load(weights, backbone=backbone, device="cpu")
        name = model.architecture.name
        require(backbone is None or backbone_name(backbone) == name, f"{weights} holds a {name}. Leave --backbone out.")
        model.set_size(flags.size or model.preprocessing.size)
        model.head = Head(model.width)
        store = store_for(model, files, side)
    else:
        backbone = DEFAULT_BACKBONE if backbone is None else backbone
        name = backbone_name(backbone)
        has_public = bool(public_config(name))
        weights = weights or ("public" if prefer_public and has_public else "random")
        public = weights == "public"
        require(has_public or not public, f"The backbone {name} has no public weights. Use --weights random.")
        largest = 128 if device.type == "cpu" else 224
        size = flags.size or run.choose("size", lambda: working_size(name, side, weights != "random", largest))
        store = open_store(files, stored_side(size, side))
        model = new_model(backbone, public, size, store.pixels, store.statistics(), flags.seed)
        if weights not in ("public", "random"):
            read_weights(model.backbone.get_submodule("module") if name == OWN else model.backbone, Path(weights))
    report_skipped(store.files.skipped)
    require(len(store) > 1, f"Only one image in {files.root} can be read, and training needs at least two.")
    run.expect_content("images", store.digest)
    if weights not in ("public", "random"):
        run.expect_content("starting weights", weights_digest(model))
    return Start(model, store, str(weights))


def stored_side(size: int, side: int) -> int:
    """Small images are stored as they are, and enlarged by the crop."""
    return max(8, min(size, side))


def store_for(model: Model, files: Files, side: int | None = None) -> Store:
    """The files, read as this model reads images."""
    side = stored_side(model.preprocessing.size, side or typical_side(files))
    return open_store(files, side, model.preprocessing.pixels)


def weights_digest(model: Model) -> str:
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()


def report_skipped(skipped: list[Skipped]) -> None:
    for item in skipped[:10]:
        warn(f"Skipped {item.path}: {item.reason}")
    if len(skipped) > 10:
        warn(f"Skipped {len(skipped) - 10:,} more files. --json lists them all.")
