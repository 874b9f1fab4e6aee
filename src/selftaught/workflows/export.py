"""Hand a model over to another library."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from selftaught.atomic import replacing
from selftaught.errors import require, unknown
from selftaught.exporters import detectron2, onnx, pytorch
from selftaught.extras import need_extra
from selftaught.model.registry import ModelName, open_model
from selftaught.model.text import is_text, open_text_model
from selftaught.workflows.outputs import claim, claimed

FORMATS = ("timm", "torchvision", "onnx", "detectron2", "transformers")


@dataclass(frozen=True)
class Exported:
    format: str
    files: list[str]


def export(
    model: ModelName,
    out: str | Path,
    *,
    format: str | None = None,
    layer: int | None = None,
    size: int | None = None,
    backbone: str | nn.Module | None = None,
) -> Exported:
    """Write one ONNX file; or weights, their configuration, and a short script that loads both without selftaught.

    `out` is a folder, or a file ending in `.onnx`, `.safetensors`, `.pt` or `.pth` whose companions go beside it.
    """
    target = Path(out).expanduser()
    is_onnx = target.suffix.lower() == ".onnx"
    format = format or ("onnx" if is_onnx else "transformers" if is_text(model) else "timm")
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    require(format == "onnx" or not is_onnx, f"{target} is named as an ONNX file, but --format is {format}.")
    require((format == "transformers") == is_text(model), "Text encoders, and only they, export as transformers.")
    if format == "transformers":
        require((layer, size) == (None, None), "--layer and --size are for models of images.")
        return _export_text(model, target)
    net = open_model(model, None, size, backbone, "cpu")
    if layer is not None:
        net.cut_at(layer)
    if format == "onnx":
        need_extra("onnx", "onnx", "onnxruntime", "onnxscript")
        path = claim(target if target.suffix else target / "model.onnx", [".onnx"], onnx.is_ours)
        onnx.write(net, path)
        return Exported(format, [str(path)])
    if format == "detectron2":
        weights = target if target.suffix else target / "model.pkl"
        require(weights.suffix.lower() == ".pkl", f"--out must end in .pkl, but is {weights}.")
        with claimed(weights, config := weights.with_suffix(".yaml")):
            detectron2.write(net, weights, config)
        return Exported(format, [str(weights), str(config)])
    if target.suffix.lower() in pytorch.SUFFIXES:
        weights, config, script = target, target.with_suffix(".json"), target.with_name(f"load_{target.stem}.py")
    else:
        weights, config, script = target / "model.safetensors", target / "config.json", target / "load.py"
    with claimed(weights, config, script):
        pytorch.write(net, format, weights, config, script)
    return Exported(format, [str(weights), str(config), str(script)])


def _export_text(model: Any, folder: Path) -> Exported:
    with tempfile.TemporaryDirectory() as scratch:
        open_text_model(model, "cpu").write(Path(scratch))
        made = sorted(path for path in Path(scratch).rglob("*") if path.is_file())
        targets = [folder / path.relative_to(scratch) for path in made]
        with claimed(*targets):
            for path, target in zip(made, targets, strict=True):
                with replacing(target) as partial:
                    shutil.copyfile(path, partial)
    return Exported("transformers", [str(target) for target in targets])
