"""A ResNet for Detectron2: weights under its names, and the settings without which they read the wrong numbers."""

import json
import pickle
import re
from pathlib import Path
from typing import Any

from selftaught.atomic import replacing
from selftaught.errors import require
from selftaught.model import Model

RENAMES: tuple[tuple[str, Any], ...] = (
    (r"^(conv|bn)1\.", r"stem.\g<1>1."),
    (r"bn(\d)\.", r"conv\1.norm."),
    (r"downsample\.0\.", "shortcut."),
    (r"downsample\.1\.", "shortcut.norm."),
    (r"^layer(\d)", lambda match: f"res{int(match[1]) + 1}"),
)
SETTINGS = """# Written by selftaught. Merge it over a config with a ResNet backbone: cfg.merge_from_file(THIS_FILE).
MODEL:
  WEIGHTS: {weights}  # relative to the working folder
  PIXEL_MEAN: {mean}
  PIXEL_STD: {std}
  RESNETS:
    DEPTH: {depth}
    RES2_OUT_CHANNELS: {channels}
    STRIDE_IN_1X1: False  # the stride is in the 3x3 convolution, unlike Detectron2's default
INPUT:
  FORMAT: RGB  # its default is BGR
"""


def write(model: Model, weights: Path, config: Path) -> None:
    """Write a plain ResNet's weights as Detectron2's pickle, and its settings as a YAML file."""
    built, steps = model.architecture, model.preprocessing
    match = re.fullmatch(r"resnet(18|34|50|101|152)(\..*)?", built.name)
    require(match, f"Detectron2 has no {built.name}. It takes resnet18, 34, 50, 101 or 152.")
    require(not model.adapter, "Detectron2 takes a plain backbone, and this one is adapted. Export the plain one.")
    advice = "Pretrain from public weights, or above 64 px."
    require(not built.small_stem, f"Detectron2 has no stem for small images. {advice}")
    rgb = steps.pixels.channels == 3 and not (steps.pixels.high or steps.pixels.bands)
    plain = rgb and not (steps.edges or built.layer_norm or model.layer)
    require(plain, "Detectron2 reads 8-bit RGB into a whole, plain ResNet, which this model is not. Use --format onnx.")
    assert match
    arrays = {}
    for name, tensor in model.backbone.state_dict().items():
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name)
        if not name.endswith("num_batches_tracked"):
            arrays[name] = tensor.contiguous().numpy()
    mean, std = ([round(255 * value, 5) for value in values] for values in (steps.mean, steps.std))
    shape = {"depth": match[1], "channels": 64 if int(match[1]) < 50 else 256}
    with replacing(config) as partial:
        partial.write_text(SETTINGS.format(weights=json.dumps(str(weights)), mean=mean, std=std, **shape))
    with replacing(weights) as partial:
        partial.write_bytes(pickle.dumps({"model": arrays, "__author__": "selftaught", "matching_heuristics": True}))
