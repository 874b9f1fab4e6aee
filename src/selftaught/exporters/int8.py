"""An ONNX graph whose backbone multiplies matrices in 8-bit integers."""

import logging
import tempfile
from pathlib import Path
from typing import Any

from selftaught.errors import require


def backbone_products(proto: Any) -> list[str]:
    """Name the products with the backbone's weights. The layers after it are small, and decide: they stay exact."""
    weights = {tensor.name for tensor in proto.graph.initializer}
    return [
        node.name
        for node in proto.graph.node
        if node.op_type == "MatMul"
        and node.input[1] in weights
        and any(note.key == "namespace" and "backbone" in note.value for note in node.metadata_props)
    ]


def quantised(proto: Any, products: list[str]) -> Any:
    """Return the graph with ONNX Runtime's dynamic quantisation of these products. This alters `proto`."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    require(
        products, "--int8 speeds up the matrix products of a transformer, and this backbone has none. Leave it out."
    )
    del proto.graph.value_info[:]  # the quantiser transposes some weights, and infers the shapes again
    logging.disable(logging.WARNING)  # it advises on the root logger
    try:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "model.onnx")
            # In the full range, the sums overflow on processors without VNNI.
            quantize_dynamic(proto, path, ["MatMul"], per_channel=True, reduce_range=True, nodes_to_quantize=products)
            return onnx.load(path)
    finally:
        logging.disable(logging.NOTSET)
