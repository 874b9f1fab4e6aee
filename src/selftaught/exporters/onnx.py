"""One ONNX file that takes any number of images, with the channel statistics inside."""

import json
import logging
import warnings
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from selftaught.errors import UserError, require
from selftaught.exporters.int8 import backbone_products, quantised
from selftaught.model import AnomalyModel, Model
from selftaught.model.folder import describe
from selftaught.nets.backbones import licence, reads_any_size

PRODUCER = "selftaught"
FIRST = ("probabilities", "embeddings")  # outputs that programs may take by their place


class Graph(nn.Module):
    """This is the network that is exported. It gives the model's outputs in the order of `names`."""

    def __init__(self, model: Model | AnomalyModel, names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        outputs = self.model.outputs(images)
        return tuple(outputs[name] for name in self.names)


def session_of(content: bytes) -> Any:
    """Open the content of an ONNX file in ONNX Runtime."""
    import onnxruntime

    return onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])


def convert(whole: Model | AnomalyModel, int8: bool) -> list[bytes]:
    """Return the content of the file in fp32 and, if asked, then in int8. This alters `whole`.

    The file is refused unless a trial run agrees with the model.
    """
    import onnx

    model, shape = (
        (whole, whole.preprocessing.input_shape) if isinstance(whole, Model) else (whole.net, whole.input_shape)
    )
    size = sum(weight.nbytes for weight in model.backbone.parameters())
    require(size < 2e9, f"An ONNX file holds under 2 GB, and this model has {size / 1e9:.1f}. Distil it first.")
    steps = model.preprocessing
    sample = torch.rand(3, steps.pixels.channels, *shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = whole.to(memory_format=torch.contiguous_format).eval().outputs(sample)
    names = sorted(expected, key=lambda name: name not in FIRST)
    graph = Graph(whole, names).eval()
    if reads_any_size(model.architecture.name) and steps.input_shape != (model.architecture.size,) * 2:
        # Resample the position embeddings now: ONNX would do it differently.
        model.backbone.set_input_size(img_size=steps.input_shape)  # type: ignore[operator]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                graph,
                (sample[:2],),
                input_names=["images"],
                output_names=names,
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(f"PyTorch cannot export {model.architecture.name} to ONNX: {error.__cause__!r:.300}") from error
    assert program
    proto = program.model_proto
    proto.producer_name = PRODUCER
    products = backbone_products(proto)
    for part in (*proto.graph.node, *proto.graph.value_info, *proto.graph.initializer, proto.graph):
        del part.metadata_props[:]  # stack traces, with the paths of this computer
    stated = {
        "input": f"float32 (batch, {', '.join(map(str, sample.shape[1:]))}) from 0 to 1: the whole upright "
        "image, resized bicubically. 8-bit values are divided by 255; deeper ones are scaled from low to high. "
        "Where least or most is set, low to high takes half of 0 to 1, and the values beyond take the rest by log1p.",
        "pixels": json.dumps(asdict(steps.pixels)),
        "licence": licence(model.architecture) or "",  # of the backbone's public weights
        "classes": json.dumps(model.readout.names if model.readout else whole.classes),
        "readout": json.dumps(describe(model)["readout"]),
    }
    onnx.helper.set_model_props(proto, stated)
    content = proto.SerializeToString()
    found = session_of(content).run(None, {"images": sample.numpy()})
    pairs = zip(found, (expected[name].float() for name in names), strict=True)
    alike = all(np.allclose(a, b, atol=1e-3 * max(1, float(b.abs().max()))) for a, b in pairs)
    require(alike, f"ONNX Runtime gives other numbers for {model.architecture.name}. Use --format timm.")
    return [content, quantised(proto, products).SerializeToString()] if int8 else [content]
