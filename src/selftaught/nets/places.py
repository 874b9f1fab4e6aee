"""Backbones named by a place, `hf-hub:OWNER/NAME[@REVISION]` or `local-dir:FOLDER`, in the layout that timm saves.

A place is a stranger's files. Of its configuration only plain numbers and known words are kept, and its weights must be
safetensors. So nothing in it runs, or leads to another file.
"""

import json
import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from selftaught.errors import UserError, require

PREFIXES = ("hf-hub:", "hf_hub:", "local-dir:")
OWN_MODULE = "For any other network, build it in a function and give --backbone FILE.py:FUNCTION."
# timm's arguments that a saved model may keep, each with its largest value. True and false count as 1 and 0.
LARGEST = {"depth": 128, "embed_dim": 8192, "num_heads": 128, "patch_size": 64, "reg_tokens": 64, "num_reg_tokens": 64}
LARGEST |= {"mlp_ratio": 16, "init_values": 1}
LARGEST |= dict.fromkeys(("class_token", "fc_norm", "no_embed_class", "pre_norm", "qk_norm", "qkv_bias"), 1)
POOLS = ("token", "avg", "avgmax", "max", "map")
# The images decide the first four, and the rest change no weight and no feature.
IGNORED = ("img_size", "dynamic_img_size", "dynamic_img_pad", "in_chans", "num_classes", "drop_rate", "drop_path_rate")


@dataclass(frozen=True)
class Place:
    """This is what a place's `config.json` says of its network."""

    name: str  # timm's
    arguments: dict[str, Any]
    config: dict[str, Any]  # `input_size`, `mean`, `std` and `license`, as in timm's record of public weights


def is_place(name: str) -> bool:
    """Tell whether this names a place, as opposed to a network."""
    return name.startswith(PREFIXES)


def read_place(place: str) -> Place:
    """Read and check the configuration at a place."""
    import timm

    try:
        record = json.loads(_file(place, "config.json").read_bytes())
        name, given, stated = (
            record["architecture"],
            record.get("model_args") or {},
            record.get("pretrained_cfg", record),
        )
        require(name in timm.list_models(), f"{place} holds a network that this timm does not know. Upgrade timm.")
        config = (timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()).to_dict()
        channels, height, width = map(int, stated.get("input_size") or config["input_size"])
        mean, std = (tuple(map(float, stated.get(key) or config[key])) for key in ("mean", "std"))
        arguments = {key: value for key, value in given.items() if key not in IGNORED}
        channels = int(given.get("in_chans", channels))
        if not (math.isfinite(sum(mean + std)) and min(std) > 0 and (channels != 3 or len(mean) == len(std) == 3)):
            raise ValueError("mean and std do not describe its channels")
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise UserError(f"The config.json of {place} is not one of timm's ({error!r}). {OWN_MODULE}") from error
    for key, value in arguments.items():
        require(is_plain(key, value), f"{place} needs the argument {key!r} at a value that is not plain. {OWN_MODULE}")
    terms = stated.get("license")
    terms = terms if isinstance(terms, str) and terms.isprintable() and 0 < len(terms) <= 200 else "unknown"
    found = {"input_size": (channels, height, width), "mean": mean, "std": std, "license": terms}
    return Place(name, arguments, found | {key: config[key] for key in ("fixed_input_size", "classifier")})


def is_plain(key: str, value: Any) -> bool:
    """Tell whether timm may be given this argument from a file."""
    if key == "global_pool":
        return value in POOLS
    return key in LARGEST and (value is None or (isinstance(value, int | float) and 0 <= value <= LARGEST[key]))


def read_weights(place: str, classifier: str | tuple[str, ...] | None) -> dict[str, Tensor]:
    """Return the weights at a place, without those of its `classifier` layers."""
    try:
        weights = safetensors.torch.load_file(_file(place, "model.safetensors"))
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"The model.safetensors of {place} cannot be read ({error}).") from error
    layers = (classifier,) if isinstance(classifier, str) else classifier or ()
    kept = {name: tensor for name, tensor in weights.items() if name.rpartition(".")[0] not in layers}
    require(kept, f"The model.safetensors of {place} holds no backbone.")
    return kept


def _file(place: str, name: str) -> Path:
    source, _, where = place.partition(":")
    path = Path(where).expanduser() / name if source == "local-dir" else _download(where, name)
    require(path.is_file(), f"{place} has no {name}. Save the network there with timm.models.save_for_hf.")
    return path


@cache
def _download(address: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    repository, _, revision = address.partition("@")
    try:
        return Path(hf_hub_download(repository, name, revision=revision or None))
    except Exception as error:  # the hub's client raises errors of many kinds
        raise UserError(
            f"Could not get {name} of hf-hub:{address} ({str(error).partition(chr(10))[0]}). "
            "Check the name and the connection to huggingface.co. For gated weights, log in with `hf auth login`."
        ) from error
