"""A model on disk: `model.json` and `model.safetensors`. Loading never runs code from either."""

import json
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn

from selftaught.atomic import replacing, write_json
from selftaught.console import warn
from selftaught.data.pixels import Pixels
from selftaught.devices import pick_device, seeded
from selftaught.errors import Damaged, UserError, require
from selftaught.migrations import upgrade_model
from selftaught.model.encoder_folder import require_self_contained
from selftaught.model.network import Model, Preprocessing
from selftaught.nets.adapter import Adapter
from selftaught.nets.backbones import OWN, Architecture, build_backbone, with_layer_norm
from selftaught.nets.familiarity import Familiarity
from selftaught.nets.heads import Head, Layer
from selftaught.nets.own import is_own, own_backbone
from selftaught.nets.readouts import READOUTS

FORMAT = 3  # `upgrade_model` fills in what earlier records lack
LARGEST_SIDE = 2**12
SEAL_KEY = "selftaught_checksum"
Net = TypeVar("Net")


def describe(model: Model) -> dict[str, Any]:
    """Return the record for `model.json`, which holds all but the weights that it takes to build `model` again."""
    return {
        "format": FORMAT,
        "architecture": asdict(model.architecture),
        "preprocessing": asdict(model.preprocessing),
        "adapter": model.adapter.layout if model.adapter else None,
        "head": [asdict(layer) for layer in model.head.layers],
        "domain": model.domain,
        "precision": model.precision,
        "tile": model.tile,
        "pretrained_by": model.pretrained_by,
        "classes": model.classes,
        "readout": {"task": model.readout.task} | asdict(model.readout) if model.readout else None,
        "familiar": len(model.familiarity.bank) if model.familiarity else 0,
        "labelled": " ".join(sorted(model.labelled)),
    }


def save(model: Model, folder: Path) -> None:
    """Write `model` into `folder`, as `model.json` and `model.safetensors`."""
    assert not model.layer
    (folder / "model.json").unlink(missing_ok=True)  # a kill must not pair new weights with old class names
    write_tensors(folder / "model.safetensors", model.state_dict())
    write_json(folder / "model.json", describe(model))


def load_images_model(path: str | Path, *, backbone: str | nn.Module | None = None, device: str | None = None) -> Model:
    """Load the image model in a folder, for inference. One trained on your own module needs that `backbone` again."""
    folder = Path(path).expanduser()
    record = saved_record(folder)
    require("text" not in record, f"{folder} holds a text encoder, which embed, evaluate and export take.")
    model = build(folder / "model.json", lambda model: model, backbone)
    read_weights(model, folder / "model.safetensors")
    return model.place(pick_device(device)).eval()


def saved_record(folder: Path) -> dict[str, Any]:
    """Return the contents of a folder's `model.json`, or raise an error that says why there is no usable model."""
    if not (folder / "model.json").is_file():
        require(not (folder / "run.json").exists(), f"The run in {folder} is not finished. Run its command again.")
        problem = f"There is no model in {folder}" if folder.exists() else f"{folder} does not exist"
        raise UserError(f"{problem}. Give a run folder, or a timm model as in public:resnet18 or random:resnet18.")
    with suppress(OSError, UserError):  # a model needs no run.json
        if read_record(folder / "run.json", FORMAT).get("result") is None:
            warn(f"The last command in {folder} did not finish, so this is the model from before it. Run it again.")
    record = read_record(folder / "model.json", FORMAT)
    if "text" in record:
        require_self_contained(folder, record["text"])
    return record


def build(path: Path, wrap: Callable[[Model], Net], backbone: str | nn.Module | None) -> Net:
    """Build the model that the record at `path` describes, and return `wrap` of it.

    Its weights are still to be read.
    """
    try:
        with seeded(0):
            return wrap(_build(upgrade_model(read_record(path, FORMAT)), backbone))
    except (LookupError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise Damaged(f"{path} is damaged ({error!r}). Restore it from a copy.") from error


def read_record(path: Path, newest: int) -> dict[str, Any]:
    """Read a JSON object, and refuse it if its `format` is above `newest`."""
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        version = int(record["format"])
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise Damaged(f"{path} is damaged, or was not written by selftaught. Restore it from a copy.") from error
    require(version <= newest, f"{path} has format {version}; this release reads up to {newest}. Upgrade selftaught.")
    return record


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], notes: dict[str, str] | None = None, keep_as: Path | None = None
) -> None:
    """Write a safetensors file with `notes` and a checksum. Any old file moves to `keep_as`.

    It saves copies, since safetensors refuses shared memory. It writes the bytes itself, since the library's own files
    are private to their owner.
    """
    packed = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    notes = notes or {}
    with replacing(path, keep_as) as partial:
        partial.write_bytes(safetensors.torch.save(packed, notes | {SEAL_KEY: _checksum(packed, notes)}))


def read_weights(module: nn.Module, path: Path) -> dict[str, str]:
    """Load a safetensors file strictly into `module`, and return the file's notes."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            notes = file.metadata() or {}
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error}.") from error
    except safetensors.SafetensorError as error:
        raise Damaged(f"{path} is damaged, or is not a safetensors file ({error}).") from error
    if (seal := notes.pop(SEAL_KEY, None)) and seal != _checksum(tensors, notes):
        raise Damaged(f"{path} is damaged: its contents have changed since it was written.")
    try:
        module.load_state_dict(tensors)
    except RuntimeError as error:
        raise UserError(f"The weights in {path} do not fit the network: {str(error)[:400]}") from error
    return notes


def _checksum(tensors: Mapping[str, Tensor], notes: dict[str, str]) -> str:
    """Return a checksum of the tensors and notes. safetensors has none, and any bytes pass for weights."""
    total = zlib.crc32(json.dumps(notes, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), total)
        total = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def _build(record: dict[str, Any], backbone: str | nn.Module | None) -> Model:
    architecture = Architecture(**record["architecture"])
    steps = record["preprocessing"]
    if (
        max(architecture.size, steps["size"], *steps["shape"] or ()) > LARGEST_SIDE
    ):  # building runs the network once, at that size
        raise ValueError("the size is too large")
    pixels = Pixels.from_record(steps["pixels"])
    shape = steps["shape"] and tuple(steps["shape"])
    preprocessing = Preprocessing(
        steps["size"], pixels, tuple(steps["mean"]), tuple(steps["std"]), steps["edges"], shape
    )
    if architecture.name != OWN:
        net = build_backbone(architecture)
    elif backbone is not None and is_own(backbone):
        net = with_layer_norm(own_backbone(backbone)) if architecture.layer_norm else own_backbone(backbone)
    else:
        raise UserError("This model was trained on your own module. Name it again: --backbone FILE.py:FUNCTION.")
    model = Model(architecture, preprocessing, net)
    if record["adapter"]:
        model = model.with_adapter(Adapter(**record["adapter"]))
    model.head = Head(model.width, [Layer(**layer) for layer in record["head"]])
    model.domain = record["domain"]
    model.labelled = frozenset(record["labelled"].split())
    model.pretrained_by = record["pretrained_by"]
    model.precision = record["precision"]
    model.tile = record["tile"]
    if record["readout"]:
        fields = {key: tuple(value) if isinstance(value, list) else value for key, value in record["readout"].items()}
        model.set_readout(READOUTS[fields.pop("task")](**fields))  # type: ignore[index, arg-type]
    if record["familiar"]:
        model.familiarity = Familiarity(record["familiar"], model.plain_width)
    return model
