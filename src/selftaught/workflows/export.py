"""Hand a model over to another library."""

import json
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from selftaught.errors import require, unknown
from selftaught.exporters import onnx, pytorch
from selftaught.model.starts import ModelName, open_model
from selftaught.workflows.outputs import claim, need_extra, starts_with

FORMATS = ("timm", "torchvision", "onnx")


@dataclass(frozen=True)
class Exported:
    format: str
    files: list[str]


def export(
    model: ModelName,
    out: str | Path,
    *,
    format: str | None = None,
    size: int | None = None,
    backbone: str | nn.Module | None = None,
) -> Exported:
    """Write one ONNX file; or weights, their configuration, and a short script that loads both without selftaught.

    `out` is a folder, or a file ending in `.onnx`, `.safetensors`, `.pt` or `.pth` whose companions go beside it.
    """
    target = Path(out).expanduser()
    is_onnx = target.suffix.lower() == ".onnx"
    format = format or ("onnx" if is_onnx else "timm")
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    require(format == "onnx" or not is_onnx, f"{target} is named as an ONNX file, but --format is {format}.")
    net = open_model(model, None, size, backbone, "cpu")
    if format == "onnx":
        need_extra("onnx", "onnx", "onnxruntime", "onnxscript")
        path = claim(target if target.suffix else target / "model.onnx", [".onnx"], onnx.is_ours)
        onnx.write(net, path)
        return Exported(format, [str(path)])
    if target.suffix.lower() in pytorch.SUFFIXES:
        weights, config, script = target, target.with_suffix(".json"), target.with_name(f"load_{target.stem}.py")
    else:
        weights, config, script = target / "model.safetensors", target / "config.json", target / "load.py"
    claim(config, [".json"], lambda path: json.loads(path.read_text())["exported_by"] == "selftaught")
    claim(weights, pytorch.SUFFIXES, lambda _: config.exists())
    claim(script, [".py"], starts_with(pytorch.FIRST_LINE))
    pytorch.write(net, format, weights, config, script)
    return Exported(format, [str(weights), str(config), str(script)])
