"""Backbones by name: the small ones, ResNets of any width, and every timm model. Each gives one vector an image.

timm takes seconds to import, so it is imported only for its own models.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from selftaught.errors import UserError, require, unknown
from selftaught.nets import selective
from selftaught.nets.small import SMALL

OWN = "own"  # the name on record for a user's module
SMALL_STEM_UP_TO = 64  # pixels
# A vision transformer for small images: timm's own class, in a size that timm has no name for.
MINI_VIT, MINI_VIT_BASE = "vit_mini_patch4", "vit_tiny_patch16_224"
MINI_VIT_SHAPE = {"patch_size": 4, "embed_dim": 128, "depth": 4, "num_heads": 4, "global_pool": "avg", "fc_norm": False}
# DINOv3's authors take the class token as the features, where timm takes the mean of the patches.
DINOV3_VIT = re.compile(r"vit_\w+_dinov3")


@dataclass(frozen=True)
class Architecture:
    """An architecture is all that rebuilds a backbone. It is read from files, so it never names code or a path."""

    name: str
    channels: int
    size: int  # that position embeddings are laid out for
    small_stem: bool = False  # a ResNet's first convolution is 3x3 with stride 1, and there is no max-pool
    layer_norm: bool = False  # in place of batch norm
    timm_pooling: bool = False  # a DINOv3 transformer gives the mean of its patches, and not its class token


def public_config(name: str) -> dict[str, Any]:
    """Return timm's record of a backbone's public weights, which is empty if it has none."""
    if not in_timm(name) or name == MINI_VIT:
        return {}
    require(
        not name.startswith(("hf-hub:", "hf_hub:", "local-dir:")),
        f"{name} is a place, and not one of timm's own names, such as resnet50 or resnet50.a1_in1k. "
        "For any other network, build it in a function and give --backbone FILE.py:FUNCTION.",
    )
    import timm

    if name.partition(".")[0] not in timm.list_models():
        raise unknown("backbone", name, [*SMALL, MINI_VIT, *selective.EXAMPLES, *timm.list_models()])
    if "." in name and name not in (tagged := timm.list_pretrained()):
        raise unknown("backbone", name, tagged)
    config = timm.get_pretrained_cfg(name)
    return config.to_dict() if config and config.has_weights else {}


def licence(name: str) -> str | None:
    """Return the licence of a backbone's public weights as timm records it, or None if it has no such weights."""
    config = public_config(name)
    return (config.get("license") or "unknown") if config else None


def in_timm(name: str) -> bool:
    """Tell whether timm builds this backbone, without importing timm."""
    return not (name in SMALL or name == OWN or selective.NAME.fullmatch(name))


def timm_name(name: str) -> str:
    """Return the name of the timm model that this backbone is built from."""
    return MINI_VIT_BASE if name == MINI_VIT else name


def is_resnet(name: str) -> bool:
    """Tell whether this is a ResNet, of timm's or of SimCLR v2's."""
    return bool(selective.NAME.fullmatch(name)) or _in_family(name, "resnet")


def is_plain_vit(name: str) -> bool:
    """Tell whether this backbone comes from timm's `vision_transformer` module."""
    return _in_family(name, "vision_transformer")


def is_vit(name: str) -> bool:
    """Tell whether this is a stack of blocks on one grid of patches: a plain ViT, as CLIP's and SigLIP's, or an Eva."""
    return _in_family(name, "vision_transformer", "eva")


def default_vit(side: int) -> str:
    """Return the vision transformer for images of about `side` pixels, for methods that need one."""
    return MINI_VIT if side <= 64 else "vit_small_patch16_224"


def reads_any_size(name: str) -> bool:
    """Tell whether this is a transformer that can resample its position embeddings as it runs."""
    return _in_family(name, "vision_transformer", "deit", "eva")


def reads_any_shape(name: str) -> bool:
    """Tell whether a backbone with public weights can read images that are not square."""
    return reads_any_size(name) or not public_config(name).get("fixed_input_size")


def patch_size(name: str) -> int:
    """Return what the side of this backbone's input must be a multiple of.

    It is read from the name, not from `patch_embed`, since the working size is chosen before the network is built.
    """
    return int(match[1]) if (match := re.search(r"_patch(\d+)", name)) else 1


def build_backbone(architecture: Architecture, public: bool = False) -> nn.Module:
    """Build a backbone without a classifier, with public weights or random ones."""
    net = _as_named(architecture, public)
    return with_layer_norm(net) if architecture.layer_norm else net


def with_layer_norm(net: nn.Module) -> nn.Module:
    """Replace the network's batch norms in place, so that each image is normalised on its own."""
    for module in list(net.modules()):
        for name, child in module.named_children():
            if type(child) in (nn.BatchNorm1d, nn.BatchNorm2d):
                setattr(module, name, nn.GroupNorm(1, len(child.get_buffer("running_mean"))))
    return net


def _as_named(architecture: Architecture, public: bool) -> nn.Module:
    name = architecture.name
    require(public_config(name) or not public, f"{name} has no public weights. Start it with --weights random.")
    if name in SMALL:
        return SMALL[name](architecture.channels)
    if not in_timm(name):
        return selective.resnet(name, architecture.channels, architecture.small_stem)
    import timm

    arguments = timm_arguments(architecture)
    try:
        net: Any = timm.create_model(timm_name(name), pretrained=public, num_classes=0, **arguments)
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
        net.conv1 = nn.Conv2d(architecture.channels, len(net.bn1.weight), 3, padding=1, bias=False)
        net.maxpool = nn.Identity()
    return net


def timm_arguments(architecture: Architecture) -> dict[str, Any]:
    """Only models with a fixed input size take one; plain vision transformers can then read other sizes too."""
    import timm

    arguments: dict[str, Any] = {"in_chans": architecture.channels}
    arguments |= MINI_VIT_SHAPE if architecture.name == MINI_VIT else {}
    if DINOV3_VIT.match(architecture.name) and not architecture.timm_pooling:
        arguments["global_pool"] = "token"
    config = timm.get_pretrained_cfg(timm_name(architecture.name))
    if config and config.fixed_input_size:
        arguments["img_size"] = architecture.size
        if reads_any_size(architecture.name):
            arguments["dynamic_img_size"] = True
    return arguments


def output_width(net: nn.Module, channels: int, side: int) -> int:
    """Return the width of the network's features by running it, which raises if it cannot read such images."""
    with undisturbed(net):
        return net(torch.zeros(1, channels, side, side, device=next(net.parameters()).device)).shape[1]


@contextmanager
def undisturbed(net: nn.Module) -> Iterator[None]:
    """Inside this context, running the network changes nothing in it."""
    modes = {module: module.training for module in net.modules()}
    try:
        with torch.no_grad():
            net.eval()
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def _in_family(name: str, *families: str) -> bool:
    if not in_timm(name):
        return False
    import timm

    return timm.models.is_model_in_modules(timm_name(name), list(families))
