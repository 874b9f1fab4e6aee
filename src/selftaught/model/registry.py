"""Models that have not met the user's images yet: public weights, or random ones."""

import copy
from dataclasses import replace
from pathlib import Path

from torch import nn

from selftaught.data.files import Files
from selftaught.data.pixels import Pixels
from selftaught.data.survey import survey, typical_side
from selftaught.devices import pick_device, seeded
from selftaught.errors import require
from selftaught.model.folder import load_images_model
from selftaught.model.network import Model, Preprocessing
from selftaught.nets import backbones
from selftaught.nets.own import is_own, own_backbone

ModelName = str | Path | Model
Statistics = tuple[tuple[float, ...], tuple[float, ...]]


def backbone_name(backbone: str | nn.Module) -> str:
    return backbones.OWN if is_own(backbone) else str(backbone)


def new_model(
    backbone: str | nn.Module, public: bool, size: int, pixels: Pixels, statistics: Statistics | None, seed: int
) -> Model:
    """Public weights keep their own channel statistics on 8-bit RGB, which is what they were trained on."""
    name = backbone_name(backbone)
    config = backbones.public_config(name)
    if public and config and pixels.channels == 3 and not (pixels.high and statistics):
        statistics = tuple(config["mean"]), tuple(config["std"])
    small_stem = not public and size <= backbones.SMALL_STEM_UP_TO and backbones.is_resnet(name)
    architecture = backbones.Architecture(name, pixels.channels, size, small_stem)
    with seeded(seed):
        net = own_backbone(backbone) if is_own(backbone) else backbones.build_backbone(architecture, public)
    mean, std = statistics or ((0.5,) * pixels.channels, (0.25,) * pixels.channels)
    return Model(architecture, Preprocessing(size, pixels, mean, std), net)


def working_size(name: str, side: int, public: bool, largest: int = 224) -> int:
    """The size to train at, for images of about `side` pixels."""
    config = backbones.public_config(name)
    patch = backbones.patch_size(name)
    if config.get("fixed_input_size") and not backbones.reads_any_size(name):
        return config["input_size"][-1]
    # Public weights expect large pictures, and gain more from enlarged small ones than the extra work costs.
    size = min(largest, max(64, 2 * side) if public else max(16, 4 * patch, side))
    return patch * max(1, round(size / patch))


def check_size(size: int | None) -> None:
    require(size is None or 8 <= size <= 2048, f"--size must be from 8 to 2048 pixels, but is {size}.")


def is_saved(model: ModelName) -> bool:
    return isinstance(model, Model) or not str(model).startswith(("public:", "random:"))


def open_model(
    model: ModelName,
    files: Files | None,
    size: int | None = None,
    backbone: str | nn.Module | None = None,
    device: str | None = None,
    seed: int = 0,
) -> Model:
    """A run folder, `public:NAME` or `random:NAME`. The last two take their bands and range of values from `files`."""
    check_size(size)
    if is_saved(model):
        net = (
            copy.deepcopy(model)
            if isinstance(model, Model)
            else load_images_model(model, backbone=backbone, device=device)
        )
        net.set_size(size or net.preprocessing.size)
        return net.place(pick_device(device)) if device else net
    kind, _, name = str(model).partition(":")
    public, config = kind == "public", backbones.public_config(backbone_name(name))
    require(config or not public, f"{name} has no public weights. Use random:{name}, or a timm model.")
    if size is None and not public:
        size = working_size(backbone_name(name), typical_side(files) if files else 224, False)
    return stock_model(name, public, survey(files) if files else Pixels(3), size, seed).place(pick_device(device))


def stock_model(name: str, public: bool, pixels: Pixels, size: int | None = None, seed: int = 0) -> Model:
    """A backbone as it comes. Grey images are read as RGB, so that grey and colour folders embed alike."""
    if pixels.channels == 1 and not pixels.bands:
        pixels = replace(pixels, channels=3, low=pixels.low and pixels.low * 3, high=pixels.high and pixels.high * 3)
    return new_model(name, public, size or native_size(name), pixels, None, seed).eval()


def native_size(name: str) -> int:
    """The size that public weights were trained at; for DINOv2, the 224 of all but its last steps."""
    return 224 if "dinov2" in name else backbones.public_config(name)["input_size"][-1]
