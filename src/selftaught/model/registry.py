"""Models by name: a run folder, `public:NAME` for public weights, or `random:NAME` for untrained ones."""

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
from selftaught.model.size import working_size
from selftaught.nets import backbones
from selftaught.nets.own import is_own, own_backbone

ModelName = str | Path | Model
Statistics = tuple[tuple[float, ...], tuple[float, ...]]  # each channel's mean, and its deviation


def backbone_name(backbone: str | nn.Module) -> str:
    """Return the name that a saved model records for this backbone."""
    return backbones.OWN if is_own(backbone) else str(backbone)


def new_model(
    backbone: str | nn.Module, public: bool, size: int, pixels: Pixels, statistics: Statistics | None, seed: int
) -> Model:
    """Build a model. Public weights keep their own channel statistics on 8-bit RGB, which they were trained on."""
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


def is_saved(model: ModelName) -> bool:
    """Tell whether this names a run folder or a model in memory, as opposed to a stock backbone."""
    return isinstance(model, Model) or not str(model).startswith(("public:", "random:"))


def is_random(model: ModelName) -> bool:
    """Tell whether this names an untrained backbone."""
    return isinstance(model, str) and model.startswith("random:")


def open_model(
    model: ModelName,
    files: Files | None,
    size: int | None = None,
    backbone: str | nn.Module | None = None,
    device: str | None = None,
    seed: int = 0,
) -> Model:
    """Open a model by name, or copy one. A stock backbone takes its bands and range of values from `files`."""
    if is_saved(model):
        in_memory = isinstance(model, Model)
        net = copy.deepcopy(model) if in_memory else load_images_model(str(model), backbone=backbone, device=device)
        assert isinstance(net, Model)
        net.set_size(size or net.preprocessing.size)
        return net.place(pick_device(device)) if device else net
    name = str(model).partition(":")[2]
    public = not is_random(model)
    has_weights = backbones.public_config(backbone_name(name))
    require(has_weights or not public, f"{name} has no public weights. Use random:{name}, or a timm model.")
    where = pick_device(device)
    if size is None:
        side = typical_side(files) if files and not public else 224
        size = working_size(backbone_name(name), side, public, "embed", where)
    return stock_model(name, public, survey(files) if files else Pixels(3), size, seed).place(where)


def stock_model(name: str, public: bool, pixels: Pixels, size: int, seed: int = 0) -> Model:
    """Build a backbone as it comes. Grey images are read as RGB, so that grey and colour folders embed alike."""
    if pixels.channels == 1 and not pixels.bands:
        pixels = replace(pixels, channels=3, low=pixels.low and pixels.low * 3, high=pixels.high and pixels.high * 3)
    return new_model(name, public, size, pixels, None, seed).eval()
