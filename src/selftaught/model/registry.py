"""Models by name: a run folder, `public:NAME` for public weights, or `random:NAME` for untrained ones."""

import copy
from dataclasses import replace
from pathlib import Path

from torch import nn

from selftaught.data.files import Files
from selftaught.data.pixels import Pixels
from selftaught.data.survey import count_channels, survey, typical_side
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
    architecture = backbones.architecture_of(name, pixels.channels, size, small_stem)
    with seeded(seed):
        net = own_backbone(backbone) if is_own(backbone) else backbones.build_backbone(architecture, public, name)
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
    """Open a model by name, or copy one. A stock backbone takes its number of bands from `files`.

    It has learned no range of values, so each deep file spans its own, and its vector does not depend on other files.
    """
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
    pixels = Pixels(count_channels(files) if files else 3, stretches=True)
    return stock_model(name, public, pixels, size, seed).place(where)


def for_training(model: Model, files: Files) -> Model:
    """Give a stock backbone one range of values for all of `files`, so that it can learn from their brightness."""
    steps = model.preprocessing
    if steps.pixels.stretches:
        model.preprocessing = replace(steps, pixels=_in_colour(survey(files)))
    return model


def stock_model(name: str, public: bool, pixels: Pixels, size: int, seed: int = 0) -> Model:
    """Build a backbone as it comes. Grey images are read as RGB, so that grey and colour folders embed alike."""
    return new_model(name, public, size, _in_colour(pixels), None, seed).eval()


def _in_colour(pixels: Pixels) -> Pixels:
    return pixels.as_rgb() if pixels.channels == 1 and not pixels.bands else pixels
