"""Backbones by name: the small ones, ResNets of any width, and every timm model. Each gives one vector an image.

timm takes seconds to import, so it is imported only for its own models. A name may also be a place that holds a timm
model, up to the point where it becomes an `Architecture`.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from tenacity import Retrying, stop_after_attempt
from torch import nn

from selftaught.errors import UserError, require, unknown
from selftaught.nets import places, selective
from selftaught.nets.small import SMALL

OWN = "own"  # the name on record for a user's module
SMALL_STEM_UP_TO = 64  # pixels
# A vision transformer for small images: timm's own class, in a size that timm has no name for.
MINI_VIT, MINI_VIT_BASE = "vit_mini_patch4", "vit_tiny_patch16_224"
MINI_VIT_SHAPE = {"patch_size": 4, "embed_dim": 128, "depth": 4, "num_heads": 4, "global_pool": "avg", "fc_norm": False}
DINOV2 = "vit_small_patch14_dinov2"  # the transformer whose pretraining is continued, unless another is named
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
    arguments: dict[str, Any] = field(default_factory=dict)  # for timm, from the place that the weights came from
    licence: str | None = None  # that the place stated

    def __post_init__(self) -> None:
        require(
            not places.is_place(self.name),
            f"{self.name} is a place, where a saved model must have one of timm's own names. Restore it from a copy.",
        )
        if not all(places.is_plain(key, value) for key, value in self.arguments.items()):
            raise ValueError("its arguments are not plain")


def architecture_of(name: str, channels: int, size: int, small_stem: bool) -> Architecture:
    """Describe the backbone of this name. A place gives way to the network that it holds."""
    if not places.is_place(name):
        return Architecture(name, channels, size, small_stem)
    place = places.read_place(name)
    mini = (place.name, place.arguments) == (MINI_VIT_BASE, MINI_VIT_SHAPE)
    name, arguments = (MINI_VIT, {}) if mini else (place.name, place.arguments)
    same = arguments.get("patch_size") in (None, patch_size(name))
    require(same, f"This network's patches are not those of a {name}. {places.OWN_MODULE}")
    return Architecture(name, channels, size, small_stem, arguments=arguments, licence=place.config["license"])


def public_config(name: str) -> dict[str, Any]:
    """Return timm's record of a backbone's public weights, which is empty if it has none."""
    if not in_timm(name) or name == MINI_VIT:
        return {}
    if places.is_place(name):
        return places.read_place(name).config
    import timm

    if name.partition(".")[0] not in timm.list_models():
        raise unknown("backbone", name, [*SMALL, MINI_VIT, *selective.EXAMPLES, *timm.list_models()])
    if "." in name and name not in (tagged := timm.list_pretrained()):
        raise unknown("backbone", name, tagged)
    config = timm.get_pretrained_cfg(name)
    return config.to_dict() if config and config.has_weights else {}


def licence(architecture: Architecture) -> str | None:
    """Return the licence of a backbone's public weights as their place or timm records it, or None if it has none."""
    config = public_config(architecture.name)
    return architecture.licence or ((config.get("license") or "unknown") if config else None)


def in_timm(name: str) -> bool:
    """Tell whether timm builds this backbone, without importing timm."""
    return not (name in SMALL or name == OWN or selective.NAME.fullmatch(name))


def timm_name(name: str) -> str:
    """Return the name of the timm model that this backbone is built from."""
    if places.is_place(name):
        return places.read_place(name).name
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
    if places.is_place(name):
        place = places.read_place(name)
        return place.arguments.get("patch_size") or patch_size(place.name)
    return int(match[1]) if (match := re.search(r"_patch(\d+)", name)) else 1


def build_backbone(architecture: Architecture, public: bool = False, name: str = "") -> nn.Module:
    """Build a backbone without a classifier, with random weights or public ones: those at `name`, if it is a place."""
    net = _from_place(architecture, name) if public and places.is_place(name) else _as_named(architecture, public)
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
    source = {"pretrained_cfg_overlay": _downloaded(public_config(name))} if public else {}
    attempts = Retrying(stop=stop_after_attempt(3 if public else 1), reraise=True)  # a connection may falter
    try:
        net: Any = attempts(timm.create_model, timm_name(name), pretrained=public, num_classes=0, **arguments, **source)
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


def _downloaded(config: dict[str, Any]) -> dict[str, Any]:
    """Return the change to timm's record by which weights that are already on disk load without the network."""
    from huggingface_hub import try_to_load_from_cache

    repository, _, revision = (config.get("hf_hub_id") or "").partition("@")
    if not repository or config.get("hf_hub_filename"):
        return {}
    path = try_to_load_from_cache(repository, "model.safetensors", revision=revision or None)
    return {"file": path, "custom_load": False} if isinstance(path, str) else {}


def _from_place(architecture: Architecture, place: str) -> nn.Module:
    """Load the weights through timm, which resamples the positions and adapts the first layer to the channels."""
    import timm

    config = public_config(place)
    channels = config["input_size"][0]
    fits = channels in (3, architecture.channels)  # timm would start any other first layer at random
    require(fits, f"{place} reads {channels} channels, but the images have {architecture.channels}.")
    # With equal numbers of classes, timm refuses weights that are missing or left over.
    source = {"state_dict": places.read_weights(place, config["classifier"]), "num_classes": 0, "label_offset": 0}
    source |= {"input_size": config["input_size"]} | ({"first_conv": None} if channels != 3 else {})
    name, arguments = timm_name(architecture.name), timm_arguments(architecture)
    try:
        net: Any = timm.create_model(name, pretrained=True, num_classes=0, pretrained_cfg_overlay=source, **arguments)
    except (AssertionError, KeyError, RuntimeError, TypeError, ValueError) as error:
        problem = f"The weights of {place} do not fit a plain {architecture.name}: {str(error)[:300]}"
        raise UserError(f"{problem}\n{places.OWN_MODULE}") from error
    net.pretrained_cfg.pop("state_dict", None)  # or each copy of the network would hold them again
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
    return arguments | architecture.arguments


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
