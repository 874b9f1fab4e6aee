"""Weights that load strictly into plain timm or torchvision."""

import inspect
import io
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2
import torch

from selftaught.atomic import replacing, write_json
from selftaught.console import say
from selftaught.errors import require
from selftaught.model import Model
from selftaught.model.folder import write_tensors
from selftaught.nets import adapter
from selftaught.nets.backbones import in_timm, licence, timm_arguments, timm_name
from selftaught.nets.readouts import OneClass, Readout
from selftaught.nets.stages import grid_for

SUFFIXES = (".safetensors", ".pt", ".pth")
# timm's networks that are also torchvision's, name for name and weight for weight
TORCHVISION = (
    *("resnet18", "resnet34", "resnet50", "resnet101", "resnet152", "wide_resnet50_2", "wide_resnet101_2"),
    *("resnext50_32x4d", "resnext101_32x8d", "resnext101_64x4d"),
)


def write(model: Model, library: str, weights: Path, config: Path, script: Path) -> None:
    """Write the weights for timm or torchvision, their configuration, and a script that loads them.

    This alters `model`. The script reads every value from the configuration, so no text of the user's becomes code.
    """
    name = model.architecture.name
    require(
        in_timm(name) and not model.architecture.layer_norm,
        f"{library} has no network like this one ({name}). Use --format onnx.",
    )
    name = timm_name(name).partition(".")[0]
    require(library == "timm" or name in TORCHVISION, f"torchvision has no {name} like timm's. Use --format timm.")
    require(library == "timm" or not model.adapter, "An adapted model reads timm's stages. Use --format timm.")
    # The highest score is the answer of a plain classifier. Any other readout goes into the script.
    readout = None if model.readout == OneClass(model.classes) else model.readout
    wrapped = bool(model.layer or model.preprocessing.edges or model.adapter or readout)
    if wrapped or model.architecture.small_stem:
        say(f"This model is more than a plain {name}. Load it with {script.name}.")
    if model.readout and not model.adapter:
        _attach_classifier(model)
    # Under other names, the weights cannot load into the plain network, which would give other features.
    state = model.backbone.state_dict(prefix="wrapped." * wrapped)
    if model.adapter:
        state |= model.adapter.state_dict(prefix="adapter.") | model.classifier.state_dict(prefix="classifier.")
    state = {key: value.contiguous() for key, value in state.items()}
    write_json(config, _config(model, name))
    if weights.suffix.lower() == ".safetensors":
        write_tensors(weights, state)
    else:
        torch.save(state, packed := io.BytesIO())  # on a file, it hides a full disk behind an error of its own
        with replacing(weights) as partial:
            partial.write_bytes(packed.getbuffer())
    templates = jinja2.Environment(loader=jinja2.PackageLoader("selftaught.exporters"), trim_blocks=True)
    templates.filters["repr"] = repr
    grid = model.layer and grid_for(*model.map_shapes(model.preprocessing.size)[model.layer - 1])
    text = templates.get_template("load.py.jinja").render(
        library=library,
        weights=weights,
        config=config,
        model=model,
        pixels=model.preprocessing.pixels,
        grid=grid,
        wrapped=wrapped,
        readout=readout and type(readout).__name__,
        readout_source=readout and _source(Readout, type(readout)),
        adapter_source=_source(*adapter.EXPORTED),
    )
    with replacing(script) as partial:
        partial.write_text(text + "\n", encoding="utf-8")


@torch.no_grad()
def _attach_classifier(model: Model) -> None:
    """Move the classifier into the place that the backbone keeps for one."""
    problem = f"This classifier does not fit the last layer of a plain {model.architecture.name}. Use --format onnx."
    require(not len(model.head), problem)
    size = model.preprocessing.size
    sample = torch.linspace(0, 1, size).expand(1, model.architecture.channels, size, size)
    expected = model.eval().logits(sample)
    net: Any = model.backbone
    net.reset_classifier(len(_names(model)))
    last = net.get_classifier()
    require(isinstance(last, torch.nn.Linear) and last.in_features == model.width, problem)
    last.load_state_dict(model.classifier.state_dict())
    require(torch.allclose(model.eval()(sample), expected, atol=1e-4), problem)


def _source(*definitions: Any) -> str:
    return "\n\n".join(map(inspect.getsource, definitions))


def _names(model: Model) -> tuple[str, ...]:
    return model.readout.names if model.readout else ()


def _config(model: Model, name: str) -> dict[str, Any]:
    """Return the settings in the layout of timm's hub.

    `timm.create_model("local-dir:FOLDER", pretrained=True)` reads them.
    """
    steps = model.preprocessing
    arguments = timm_arguments(model.architecture)
    return {
        "exported_by": "selftaught",
        "architecture": name,
        "num_classes": len(_names(model)),
        "label_names": _names(model),
        "readout": asdict(model.readout) if model.readout else None,
        "model_args": arguments,
        "small_stem": model.architecture.small_stem,
        "edges": steps.edges,
        "layer": model.layer,
        "adapter": model.adapter.layout if model.adapter else None,
        "pixels": asdict(steps.pixels),
        "pretrained_cfg": {
            "input_size": [steps.pixels.channels, *steps.input_shape],
            "fixed_input_size": "img_size" in arguments,
            "license": licence(model.architecture),  # of the backbone's public weights
            "interpolation": "bicubic",
            "crop_pct": 1.0,
            "crop_mode": "squash",
            "mean": steps.mean,
            "std": steps.std,
            "num_classes": len(_names(model)),
        },
    }
