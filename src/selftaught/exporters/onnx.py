"""One ONNX file that takes any number of images, with the channel statistics inside."""

import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from selftaught.atomic import replacing
from selftaught.errors import UserError, require
from selftaught.model import Model
from selftaught.nets.backbones import licence, reads_any_size

PRODUCER = "selftaught"


class Graph(nn.Module):
    """This is the network that is exported.

    It gives the class probabilities, if there are classes, and the features.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        model = self.model
        features = model.read(model.prepare(images))
        return (model.classifier(model.head(features)).softmax(1), features) if model.classes else (features,)


def write(model: Model, path: Path) -> None:
    """Write `model` as an ONNX file, which alters it. The file is written only if a trial run agrees with the model."""
    import onnx
    import onnxruntime

    size = sum(weight.nbytes for weight in model.backbone.parameters())
    require(size < 2e9, f"An ONNX file holds under 2 GB, and this model has {size / 1e9:.1f}. Distil it first.")
    steps = model.preprocessing
    sample = torch.rand(3, steps.pixels.channels, *steps.input_shape, generator=torch.Generator().manual_seed(0))
    graph = Graph(model.to(memory_format=torch.contiguous_format)).eval()
    with torch.no_grad():
        expected = graph(sample)
    if reads_any_size(model.architecture.name) and steps.input_shape != (model.architecture.size,) * 2:
        # Resample the position embeddings now: ONNX would do it differently.
        model.backbone.set_input_size(img_size=steps.input_shape)  # type: ignore[operator]
    names = ["probabilities", "embeddings"][-len(expected) :]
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
    for part in (*proto.graph.node, *proto.graph.value_info, *proto.graph.initializer, proto.graph):
        del part.metadata_props[:]  # stack traces, with the paths of this computer
    stated = {
        "input": f"float32 (batch, {', '.join(map(str, sample.shape[1:]))}) from 0 to 1: the whole upright "
        "image, resized bicubically. 8-bit values are divided by 255; deeper ones are scaled from low to high. "
        "Where least or most is set, low to high takes half of 0 to 1, and the values beyond take the rest by log1p.",
        "pixels": json.dumps(asdict(steps.pixels)),
        "licence": licence(model.architecture.name) or "",  # of the backbone's public weights
        "classes": json.dumps(model.classes),
    }
    onnx.helper.set_model_props(proto, stated)
    content = proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    found = session.run(None, {"images": sample.numpy()})
    alike = all(np.allclose(a, b, atol=1e-3 * max(1, b.abs().max())) for a, b in zip(found, expected, strict=True))
    require(alike, f"ONNX Runtime gives other numbers for {model.architecture.name}. Use --format timm.")
    with replacing(path) as partial:
        partial.write_bytes(content)
