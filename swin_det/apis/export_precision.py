"""Converting an exported graph's linear layers and convolutions to int8 or float16, in place.

Resizing, normalization layers, attention, box geometry and NMS stay in float32.
"""

import math
from collections import Counter
from collections.abc import Container, Iterable
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from swin_det.apis.export_graph_editor import GraphEditor, get_attributes
from swin_det.apis.verify_export import open_session

_MIN_WEIGHT_SIZE = 1024
_MIN_INT8_OUTPUTS = 64  # A narrower layer is a prediction layer: cheap, and sensitive.
# Without VNNI, x86 adds pairs of uint8 × int8 products in 16 bits, which 8-bit weights overflow.
_MAX_PRODUCT_WEIGHT = 63
_MAX_STORED_WEIGHT = 127
_EPSILON = 1e-6


class _ChannelStats(NamedTuple):
    """The largest absolute value and the mean of each channel of a linear layer's input."""

    magnitudes: np.ndarray
    means: np.ndarray


def convert_to_float16(model: onnx.ModelProto) -> None:
    """Store the weights, and compute the products with them, in float16, as autocast does."""
    editor = GraphEditor(model)
    for node in model.graph.node:
        if node.op_type not in ("MatMul", "Gemm", "Conv") or not _has_weight(editor, node):
            editor.nodes.append(node)
            continue
        inputs = [
            editor.add_constant(f"{name}/half", _read_constant(editor, name).astype(np.float16))
            if name in editor.constants
            else editor.add_node("Cast", [name], f"{name}/half", to=TensorProto.FLOAT16)
            for name in node.input
        ]
        (output,) = node.output
        editor.add_node(node.op_type, inputs, f"{output}/product", **get_attributes(node))
        editor.add_node("Cast", [f"{output}/product"], output, to=TensorProto.FLOAT)
    editor.commit()


def convert_to_int8(model: onnx.ModelProto, images: Iterable[np.ndarray]) -> None:
    """Compute the linear layers in int8, calibrated on the graph inputs `images`.

    Convolution weights are stored in int8 and restored when the file is loaded, because Winograd's
    algorithm in float32 is faster than a direct convolution in int8.
    """
    editor = GraphEditor(model)
    layers = {node.output[0]: node for node in model.graph.node if _is_wide_linear(editor, node)}
    stats = _measure_channels(model, [node.input[0] for node in layers.values()], images)
    for name, tensor in list(editor.constants.items()):
        if len(tensor.dims) == 4 and _is_weight(tensor):
            values, scales = _quantize(_read_constant(editor, name), (1, 2, 3), _MAX_STORED_WEIGHT)
            stored = editor.add_constant(f"{name}/int8", values)
            restored = editor.add_node("Cast", [stored], f"{name}/float", to=TensorProto.FLOAT)
            editor.add_node("Mul", [restored, editor.add_constant(f"{name}/scales", scales)], name)
            del editor.constants[name]
    bias_nodes = _find_bias_nodes(editor, model, layers)
    for node in model.graph.node:
        if node.output[0] in layers:
            bias_node = bias_nodes.get(node.output[0])
            _add_int8_linear(editor, node, bias_node, stats[node.input[0]])
        elif bias_nodes.keys().isdisjoint(node.input):
            editor.nodes.append(node)
    editor.commit()


def _find_bias_nodes(
    editor: GraphEditor, model: onnx.ModelProto, layer_outputs: Container[str]
) -> dict[str, onnx.NodeProto]:
    """Map each layer output whose only consumer adds a constant vector to that consumer."""
    use_counts = Counter(name for node in model.graph.node for name in node.input)
    return {
        node.input[0]: node
        for node in model.graph.node
        if node.op_type == "Add" and node.input[0] in layer_outputs
        if use_counts[node.input[0]] == 1 and node.input[1] in editor.constants
        if len(editor.constants[node.input[1]].dims) == 1
    }


def _add_int8_linear(
    editor: GraphEditor,
    node: onnx.NodeProto,
    bias_node: onnx.NodeProto | None,
    stats: _ChannelStats,
) -> None:
    """Add the pattern that ONNX Runtime fuses into one `DynamicQuantizeMatMul`."""
    (x, weight_name, *bias_names), (output,) = node.input, node.output
    if bias_node is not None:
        bias_names, output = [*bias_names, bias_node.input[1]], bias_node.output[0]
    weight = _read_constant(editor, weight_name)
    weight = weight.T if get_attributes(node).get("transB") else weight

    def add_constant(name: str, values: np.ndarray) -> str:
        return editor.add_constant(f"{output}/{name}", values)

    # SmoothQuant: the weights take over half of the spread among the input channels' magnitudes.
    magnitudes = stats.magnitudes.clip(min=max(0.1 * np.median(stats.magnitudes), _EPSILON))
    factors = np.sqrt(np.abs(weight).max(axis=1).clip(min=_EPSILON) / magnitudes)
    values, weight_scales = _quantize(weight / factors[:, None], (0,), _MAX_PRODUCT_WEIGHT)
    # The bias cancels the mean effect of the weights' rounding errors.
    bias = stats.means @ (weight - values * weight_scales * factors[:, None])
    bias += sum(_read_constant(editor, name) for name in bias_names)

    x = editor.add_node("Mul", [x, add_constant("factors", factors)], f"{output}/smoothed")
    quantized, scale, zero_point = (f"{output}/{name}" for name in ("input", "scale", "zero_point"))
    outputs = [quantized, scale, zero_point]
    editor.nodes.append(helper.make_node("DynamicQuantizeLinear", [x], outputs, quantized))
    inputs = [scale, add_constant("weight_scales", weight_scales[0])]
    scales = editor.add_node("Mul", inputs, f"{output}/scales")
    inputs = [quantized, add_constant("weight", values), zero_point]
    x = editor.add_node("MatMulInteger", inputs, f"{output}/integer")
    x = editor.add_node("Cast", [x], f"{output}/float", to=TensorProto.FLOAT)
    x = editor.add_node("Mul", [x, scales], f"{output}/product")
    editor.add_node("Add", [x, add_constant("bias", bias)], output)


def _measure_channels(
    model: onnx.ModelProto, names: list[str], images: Iterable[np.ndarray]
) -> dict[str, _ChannelStats]:
    """Return the statistics of the channels-last values `names` over the graph inputs `images`."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    editor, outputs = GraphEditor(probe), []
    editor.nodes += probe.graph.node
    first_axis = editor.add_constant("calibration/first_axis", np.array([0]))
    for name in (names := list(dict.fromkeys(names))):
        rows = editor.add_node("Flatten", [name], f"{name}/rows", axis=-1)
        magnitudes = editor.add_node("Abs", [rows], f"{name}/magnitudes")
        for op_type, x in (("ReduceMax", magnitudes), ("ReduceMean", rows)):
            outputs += [editor.add_node(op_type, [x, first_axis], f"{name}/{op_type}", keepdims=0)]
    editor.commit()
    probe.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    session = open_session(probe.SerializeToString())
    runs = [session.run(outputs, {"image": image}) for image in images]
    columns = list(zip(*runs, strict=True))
    return {
        name: _ChannelStats(np.max(maxima, axis=0), np.mean(means, axis=0))
        for name, maxima, means in zip(names, columns[::2], columns[1::2], strict=True)
    }


def _quantize(
    weight: np.ndarray, axes: tuple[int, ...], max_value: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return int8 values, and the scale that each slice over `axes` shares."""
    scales = np.abs(weight).max(axis=axes, keepdims=True).clip(min=_EPSILON) / max_value
    return (weight / scales).round().astype(np.int8), scales


def _is_wide_linear(editor: GraphEditor, node: onnx.NodeProto) -> bool:
    if node.op_type not in ("MatMul", "Gemm") or not _has_weight(editor, node):
        return False
    shape = editor.constants[node.input[1]].dims
    output_axis = 0 if get_attributes(node).get("transB") else 1
    return len(shape) == 2 and shape[output_axis] >= _MIN_INT8_OUTPUTS


def _has_weight(editor: GraphEditor, node: onnx.NodeProto) -> bool:
    return node.input[1] in editor.constants and _is_weight(editor.constants[node.input[1]])


def _is_weight(tensor: TensorProto) -> bool:
    return tensor.data_type == TensorProto.FLOAT and math.prod(tensor.dims) >= _MIN_WEIGHT_SIZE


def _read_constant(editor: GraphEditor, name: str) -> np.ndarray:
    return numpy_helper.to_array(editor.constants[name])
