"""Static int8 quantisation of the backbone of an ONNX file."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from satclf.data import Chips
from satclf.inference.drift import NOVEL_FRACTION
from satclf.inference.onnx_predictor import OnnxPredictor, import_onnx_runtime
from satclf.inference.predictor import INPUT_NAME, OUTPUT_NAMES
from satclf.utils import import_extra

BATCH_SIZE = 8
BACKBONE_OPS = ("Conv", "Relu", "MaxPool", "Concat", "Split", "Add", "Pad")


def quantise_model(path: Path, chips: Chips) -> OnnxPredictor:
    """Quantise `path` in place, with activation ranges from `chips`. The normalisation and the head stay float32."""
    runtime, quantization = import_onnx_runtime(), import_onnx_runtime("onnxruntime.quantization")
    onnx = import_extra("onnx", "onnx")
    float_novelty = OnnxPredictor(str(path)).predict_chips(chips).novelty
    options = runtime.SessionOptions()  # Basic graph optimisation folds each bias into its convolution.
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folded_path := path.with_name("folded.onnx"))
    runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    proto = onnx.load(folded_path)
    _move_relu_before_pooling(proto.graph)
    onnx.save(proto, folded_path)
    graph = onnx.shape_inference.infer_shapes(proto).graph
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in graph.value_info}
    node_names = [node.name for node in graph.node if node.op_type in BACKBONE_OPS and ranks.get(node.output[0]) == 4]
    offsets = range(0, len(chips), BATCH_SIZE)
    batches = ({INPUT_NAME: chips.values(slice(offset, offset + BATCH_SIZE)).astype("float32")} for offset in offsets)
    quantization.quantize_static(
        folded_path,
        path,
        SimpleNamespace(get_next=lambda: next(batches, None)),
        op_types_to_quantize=list(BACKBONE_OPS),
        nodes_to_quantize=node_names,
        per_channel=True,
        reduce_range=True,  # Weights use 7 bits, since 8 overflow on x86 processors without VNNI.
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        extra_options={"CalibMovingAverage": True},
    )
    # Quantisation error raises every chip's novelty, so it is rescaled to preserve the fraction marked for review.
    int8_novelty = OnnxPredictor(str(path)).predict_chips(chips).novelty
    expected, actual = (np.quantile(values, 1 - 4 * NOVEL_FRACTION) + 1e-9 for values in (float_novelty, int8_novelty))
    proto, output_name, scale = onnx.load(path), OUTPUT_NAMES[1], np.array(expected / actual, "float32")
    novelty_node = next(node for node in proto.graph.node if output_name in node.output)
    novelty_node.output[0] = "rounded_novelty"
    proto.graph.initializer.append(onnx.numpy_helper.from_array(scale, "novelty_scale"))
    proto.graph.node.append(onnx.helper.make_node("Mul", ["rounded_novelty", "novelty_scale"], [output_name]))
    onnx.save(proto, path)
    return OnnxPredictor(str(path))


def _move_relu_before_pooling(graph: Any) -> None:
    """ReLU and max pooling commute. A ReLU fuses with a preceding convolution, and halves its activation range."""
    for pool in [node for node in graph.node if node.op_type == "MaxPool"]:
        consumers = [node for node in graph.node if pool.output[0] in node.input]
        if [node.op_type for node in consumers] == ["Relu"]:
            pool.op_type, consumers[0].op_type = "Relu", "MaxPool"
            consumers[0].attribute.extend(pool.attribute)
            del pool.attribute[:]
    del graph.value_info[:]
