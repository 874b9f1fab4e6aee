"""Backbones by name: `tiny`, `resnet9` and every timm model. Each maps images to one vector an image.

timm takes seconds to import, so it is imported only for its own models.
"""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from selftaught.errors import UserError, require, unknown
from selftaught.nets.small import SMALL

OWN = "own"  # the name on record for a user's module
SMALL_STEM_UP_TO = 64  # pixels


@dataclass(frozen=True)
class Architecture:
    """All that it takes to build a backbone again. It comes from files, so it never names code or a path."""

    name: str
    channels: int
    size: int  # that position embeddings are laid out for
    small_stem: bool = False  # a ResNet's first convolution is 3x3 with stride 1, and there is no max-pool


def public_config(name: str) -> dict[str, Any]:
    """timm's record of a backbone's public weights; empty if it has none."""
    if name in SMALL or name == OWN:
        return {}
    import timm

    if name.partition(".")[0] not in timm.list_models():
        raise unknown("backbone", name, [*SMALL, *timm.list_models()])
    if "." in name and name not in (tagged := timm.list_pretrained()):
        raise unknown("backbone", name, tagged)
    config = timm.get_pretrained_cfg(name)
    return config.to_dict() if config and config.has_weights else {}


def is_resnet(name: str) -> bool:
    return _in_family(name, "resnet")


def reads_any_size(name: str) -> bool:
    """Whether a transformer can resample its position embeddings as it runs."""
    return _in_family(name, "vision_transformer", "deit", "eva")


def patch_size(name: str) -> int:
    """What the side of a transformer's input must be a multiple of."""
    return int(match[1]) if (match := re.search(r"_patch(\d+)", name)) else 1


def build_backbone(architecture: Architecture, public: bool = False) -> nn.Module:
    name = architecture.name
    require(public_config(name) or not public, f"{name} has no public weights. Start it with --weights random.")
    if name in SMALL:
        return SMALL[name](architecture.channels)
    import timm

    arguments = timm_arguments(architecture)
    try:
        net: Any = timm.create_model(name, pretrained=public, num_classes=0, **arguments)
    except (AssertionError, NotImplementedError) as error:
        raise UserError(f"{name} cannot be built with {arguments}: {error!r}. Change --size or --backbone.") from error
    except Exception as error:  # the hub's client raises errors of many kinds
        if not public:
            raise
        raise UserError(
            f"Could not get the public weights of {name} ({str(error).partition(chr(10))[0]}). "
            "Check the connection to huggingface.co, or train from scratch with --weights random."
        ) from error
    if architecture.small_stem:
        net.conv1 = nn.Conv2d(architecture.channels, net.bn1.num_features, 3, padding=1, bias=False)
        net.maxpool = nn.Identity()
    return net


def timm_arguments(architecture: Architecture) -> dict[str, Any]:
    """Only models with a fixed input size take one; plain vision transformers can then read other sizes too."""
    import timm

    arguments: dict[str, Any] = {"in_chans": architecture.channels}
    config = timm.get_pretrained_cfg(architecture.name)
    if config and config.fixed_input_size:
        arguments["img_size"] = architecture.size
        if reads_any_size(architecture.name):
            arguments["dynamic_img_size"] = True
    return arguments


@torch.no_grad()
def output_width(net: nn.Module, channels: int, side: int) -> int:
    """Found by running the network, which raises if it cannot read such images."""
    modes = {module: module.training for module in net.modules()}
    try:
        return net.eval()(torch.zeros(1, channels, side, side, device=next(net.parameters()).device)).shape[1]
    finally:
        for module, training in modes.items():
            module.training = training


def _in_family(name: str, *families: str) -> bool:
    if name in SMALL or name == OWN:
        return False
    import timm

    return timm.models.is_model_in_modules(name, list(families))
