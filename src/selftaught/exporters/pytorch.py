"""Weights that load strictly into plain timm or torchvision."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2
import torch
from torch import Tensor

from selftaught.atomic import replacing, write_json
from selftaught.errors import require
from selftaught.model import Model
from selftaught.model.folder import write_tensors
from selftaught.nets.backbones import OWN, timm_arguments
from selftaught.nets.small import SMALL

SUFFIXES = (".safetensors", ".pt", ".pth")
FIRST_LINE = '"""Written by selftaught.'
# timm's networks that are also torchvision's, name for name and weight for weight
TORCHVISION = (
    *("resnet18", "resnet34", "resnet50", "resnet101", "resnet152", "wide_resnet50_2", "wide_resnet101_2"),
    *("resnext50_32x4d", "resnext101_32x8d", "resnext101_64x4d"),
)


def write(model: Model, library: str, weights: Path, config: Path, script: Path) -> None:
    name = model.architecture.name.partition(".")[0]
    require(name not in (*SMALL, OWN), f"{library} has no network like this one ({name}). Use --format onnx.")
    require(library == "timm" or name in TORCHVISION, f"torchvision has no {name} like timm's. Use --format timm.")
    state: dict[str, Tensor] = {key: value.contiguous() for key, value in model.backbone.state_dict().items()}
    write_json(config, _config(model, name))  # first, as it marks the other files as ours
    if weights.suffix.lower() == ".safetensors":
        write_tensors(weights, state)
    else:
        with replacing(weights) as partial, partial.open("wb") as file:
            torch.save(state, file)
    # The script reads every value from the configuration, so no text of the user's becomes code.
    templates = jinja2.Environment(loader=jinja2.PackageLoader("selftaught.exporters"), trim_blocks=True)
    templates.filters["repr"] = repr
    text = templates.get_template("load.py.jinja").render(
        library=library, weights=weights, config=config, model=model, pixels=model.preprocessing.pixels
    )
    with replacing(script) as partial:
        partial.write_text(text + "\n", encoding="utf-8")


def _config(model: Model, name: str) -> dict[str, Any]:
    """In the layout of timm's hub, so that `timm.create_model("local-dir:FOLDER", pretrained=True)` reads it."""
    steps, arguments = model.preprocessing, timm_arguments(model.architecture)
    return {
        "exported_by": "selftaught",
        "architecture": name,
        "num_classes": 0,
        "model_args": arguments,
        "small_stem": model.architecture.small_stem,
        "pixels": asdict(steps.pixels),
        "pretrained_cfg": {
            "input_size": [steps.pixels.channels, steps.size, steps.size],
            "fixed_input_size": "img_size" in arguments,
            "interpolation": "bicubic",
            "crop_pct": 1.0,
            "crop_mode": "squash",
            "mean": steps.mean,
            "std": steps.std,
            "num_classes": 0,
        },
    }
