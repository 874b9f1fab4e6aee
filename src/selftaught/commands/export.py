"""Hand a model over to another library."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from selftaught.atomic import replacing
from selftaught.commands import command
from selftaught.commands.options import ExportOptions
from selftaught.errors import require, unknown
from selftaught.exporters import detectron2, onnx, pytorch
from selftaught.extras import need_extra
from selftaught.model.registry import open_model
from selftaught.model.text import is_text, open_text_model
from selftaught.runs.outputs import claim, claimed, remember, unedited

FORMATS = ("timm", "torchvision", "onnx", "detectron2", "transformers")


@dataclass(frozen=True)
class Exported:
    """The result of `export`."""

    format: str
    files: list[str]


@command(ExportOptions)
def export(options: ExportOptions) -> Exported:
    """Write one ONNX file; or weights, their configuration, and a short script that loads both without selftaught.

    `out` is a folder, or a file ending in `.onnx`, `.safetensors`, `.pt` or `.pth` whose companions go beside it.
    """
    target = Path(options.out).expanduser()
    is_onnx = target.suffix.lower() == ".onnx"
    text = is_text(options.model)
    format = options.format or ("onnx" if is_onnx else "transformers" if text else "timm")
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    require(format == "onnx" or not is_onnx, f"{target} is named as an ONNX file, but --format is {format}.")
    require((format == "transformers") == text, "Text encoders, and only they, export as transformers.")
    if format == "transformers":
        require(options.layer is None and options.size is None, "--layer and --size are for models of images.")
        return _export_text(options.model, target)
    net = open_model(options.model, None, options.size, options.backbone, "cpu")
    if options.layer is not None:
        net.cut_at(options.layer)
    if format == "onnx":
        need_extra("onnx", "onnx", "onnxruntime", "onnxscript")
        path = claim(target if target.suffix else target / "model.onnx", [".onnx"], unedited("export"))
        onnx.write(net, path)
        remember(path, "export")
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
