"""Hand a model over to another library."""

import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from selftaught.atomic import replacing
from selftaught.commands import command
from selftaught.commands.options import ExportOptions
from selftaught.data.clips import find_frames
from selftaught.data.files import Files, sample_rows
from selftaught.data.labels.classes import Labels
from selftaught.data.tiling import in_tiles
from selftaught.errors import UserError, require, unknown
from selftaught.exporters import detectron2, onnx, pytorch
from selftaught.extras import need_extra
from selftaught.model import Model
from selftaught.model.anomaly import AnomalyModel, load_anomaly_model
from selftaught.model.registry import open_model
from selftaught.model.task_nets import saved_kind
from selftaught.model.text import is_text, open_text_model
from selftaught.runs.outputs import claim, claimed, remember, unedited
from selftaught.tasks import linear_task
from selftaught.tasks.quantisation import Cost, measure
from selftaught.tasks.splits import unseen

FORMATS = ("timm", "torchvision", "onnx", "detectron2", "transformers")
COMPARED = 300  # images without labels, at most, that --int8 is tried on
AT_ANOTHER_SIZE = "Probabilities, thresholds and unfamiliar images hold only at the size that the model was fitted at."
IN_FP32 = (
    "An export does not compute in bf16, as this model's backbone does on hardware that has it, so its answers may "
    "differ slightly from those of predict there. A model made with --precision fp32 has no such difference."
)


@dataclass(frozen=True)
class Exported:
    """The result of `export`."""

    format: str
    files: list[str]
    notes: list[str] = field(default_factory=list)  # on how its answers may differ from `predict`'s
    int8: Cost | None = None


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
    require(format == "onnx" or not options.int8, "--int8 is for --format onnx.")
    require(options.int8 or not (options.test or options.images), "--test and --images measure the cost of --int8.")
    if format == "transformers":
        require(options.layer is None and options.size is None, "--layer and --size are for models of images.")
        return _export_text(options.model, target)
    if saved_kind(options.model) == AnomalyModel.kind:
        plain = format == "onnx" and not (options.int8 or options.layer or options.size)
        require(plain, "An anomaly model exports only as --format onnx, without --int8, --layer or --size.")
        whole = load_anomaly_model(options.model, options.backbone, "cpu")
        return _export_onnx(whole, target, options, [IN_FP32] * (whole.net.precision == "bf16"))
    net = open_model(options.model, None, options.size, options.backbone, "cpu")
    if options.layer is not None:
        net.cut_at(options.layer)
    notes = [IN_FP32] * (net.precision == "bf16")
    notes += [AT_ANOTHER_SIZE] * bool(options.size and net.readout)
    if format == "onnx":
        return _export_onnx(net, target, options, notes)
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
    notes += ["Only --format onnx tells unfamiliar images."] * bool(net.familiarity)
    with claimed(weights, config, script):
        pytorch.write(net, format, weights, config, script)
    return Exported(format, [str(weights), str(config), str(script)], notes)


def _export_onnx(net: Any, target: Path, options: ExportOptions, notes: list[str]) -> Exported:
    need_extra("onnx", "onnx", "onnxruntime", "onnxscript")
    path = claim(target if target.suffix else target / "model.onnx", [".onnx"], unedited("export"))
    files, test = _to_compare_on(net, options)
    contents = onnx.convert(net, options.int8)
    cost = None
    if files:
        cost, note = measure(net, list(map(onnx.session_of, contents)), files, test)
        notes = [*notes, note]
    elif options.int8:
        notes = [*notes, "The cost of int8 is not measured. Give labels as --test, or some images as --images."]
    with replacing(path) as partial:
        partial.write_bytes(contents[-1])
    remember(path, "export")
    return Exported("onnx", [str(path)], notes, cost)


def _to_compare_on(net: Model, options: ExportOptions) -> tuple[Files | None, Labels | None]:
    """Return the images that the cost of --int8 is measured on, and their labels if they have any."""
    if options.test:
        if not net.readout:
            raise UserError("This model gives only embeddings, so --test cannot score it. Give --images.")
        test = unseen(linear_task(net.readout.task).read_labels(options.test, net.readout.names, options.hints), net)
        return test.files, test
    if options.images:
        files = in_tiles(find_frames(options.images), net.tile)
        return files.take(sample_rows(len(files), COMPARED)), None
    return None, None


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
