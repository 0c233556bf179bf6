"""Rewriting an ONNX graph's wide 3×3 convolutions as Winograd's F(4×4, 3×3).

They are over half of a detector's multiplications, and ONNX Runtime's CPU provider computes them
directly. The file keeps the 3×3 weights, which a runtime transforms when it loads them.
"""

import numpy as np
import onnx
import torch

from swin_det.apis.export_graph_editor import GraphEditor, get_attributes
from swin_det.ops.cpu.winograd import build_transform_matrices

_ATTRIBUTES = dict(strides=[1, 1], dilations=[1, 1], pads=[1, 1, 1, 1], group=1)
MIN_CHANNELS = 128  # Below this, the transforms cost more than the products save.

_FILTER_GRAPH = """
filter (float[K, C, 3, 3] weight, float[36, 9] filter_transform) => (float[36, C, K] filters)
<int64[2] flat = {{9, -1}}, int64[3] matrices = {{36, {in_channels}, {out_channels}}}> {{
    taps = Transpose <perm = [2, 3, 1, 0]> (weight)
    rows = Reshape (taps, flat)
    transformed = MatMul (filter_transform, rows)
    filters = Reshape (transformed, matrices)
}}
"""
# In channels-last order, each `Gather` copies whole pixels. Tile t's element k is row k * T + t.
_CONVOLUTION_GRAPH = """
convolution (
    float[N, C, H, W] x, float[36, C, K] filters, float[K] bias,
    float[36, 36] patch_transform, float[16, 36] tile_transform
) => (float[N, K, H, W] y) <
    int64 zero = {{0}}, int64 one = {{1}}, int64 two = {{2}}, int64 three = {{3}},
    int64 four = {{4}}, int64 six = {{6}}, int64[1] last = {{-1}}, int64[2] spatial = {{1, 2}},
    int64[2] borders = {{1, 1}}, int64[2] last_two = {{-1, -2}},
    int64[2] patch_rows = {{36, -1}}, int64[3] patch_matrices = {{36, -1, {in_channels}}},
    int64[2] in_pixels = {{-1, {in_channels}}}, int64[2] out_pixels = {{-1, {out_channels}}}
> {{
    sizes = Shape <start = 2> (x)
    shape = Shape (x)
    image_count = Gather (shape, zero)
    height = Gather (sizes, zero)
    width = Gather (sizes, one)
    rounded_sizes = Add (sizes, three)
    tile_counts = Div (rounded_sizes, four)
    tiled_sizes = Mul (tile_counts, four)
    padded_sizes = Add (tiled_sizes, two)
    row_count = Gather (tile_counts, zero)
    column_count = Gather (tile_counts, one)
    tiles_per_image = Mul (row_count, column_count)
    tile_count = Mul (tiles_per_image, image_count)
    images = Range (zero, image_count, one)
    image_grid = Unsqueeze (images, last_two)

    channels_last = Transpose <perm = [0, 2, 3, 1]> (x)
    total_pads = Sub (padded_sizes, sizes)
    end_pads = Sub (total_pads, one)
    pads = Concat <axis = 0> (borders, end_pads)
    padded = Pad (channels_last, pads, "", spatial)
    pixels = Reshape (padded, in_pixels)

    padded_height = Gather (padded_sizes, zero)
    padded_width = Gather (padded_sizes, one)
    tiled_height = Gather (tiled_sizes, zero)
    tiled_width = Gather (tiled_sizes, one)
    tops = Range (zero, tiled_height, four)
    lefts = Range (zero, tiled_width, four)
    top_grid = Unsqueeze (tops, last)
    image_tops = Mul (image_grid, padded_height)
    origin_rows = Add (image_tops, top_grid)
    origin_starts = Mul (origin_rows, padded_width)
    origin_grid = Add (origin_starts, lefts)
    origins = Reshape (origin_grid, last)
    steps = Range (zero, six, one)
    step_column = Unsqueeze (steps, last)
    step_starts = Mul (step_column, padded_width)
    offset_grid = Add (step_starts, steps)
    offsets = Reshape (offset_grid, patch_rows)
    patch_indices = Add (offsets, origins)

    patches = Gather (pixels, patch_indices)
    flat_patches = Reshape (patches, patch_rows)
    flat_inputs = MatMul (patch_transform, flat_patches)
    inputs = Reshape (flat_inputs, patch_matrices)
    products = MatMul (inputs, filters)
    flat_products = Reshape (products, patch_rows)
    flat_tiles = MatMul (tile_transform, flat_products)
    tiles = Reshape (flat_tiles, out_pixels)

    ys = Range (zero, height, one)
    xs = Range (zero, width, one)
    tile_ys = Div (ys, four)
    tile_xs = Div (xs, four)
    inner_ys = Mod (ys, four)
    inner_xs = Mod (xs, four)
    inner_y_stride = Mul (tile_count, four)
    tile_y_offsets = Mul (tile_ys, column_count)
    inner_y_offsets = Mul (inner_ys, inner_y_stride)
    inner_x_offsets = Mul (inner_xs, tile_count)
    y_offsets = Add (tile_y_offsets, inner_y_offsets)
    x_offsets = Add (tile_xs, inner_x_offsets)
    y_grid = Unsqueeze (y_offsets, last)
    image_offsets = Mul (image_grid, tiles_per_image)
    row_offsets = Add (image_offsets, y_grid)
    output_indices = Add (row_offsets, x_offsets)
    output = Gather (tiles, output_indices)
    biased = Add (output, bias)
    y = Transpose <perm = [0, 3, 1, 2]> (biased)
}}
"""


def rewrite_convolutions(model: onnx.ModelProto) -> None:
    """Replace each 3×3 convolution of stride 1 and at least `MIN_CHANNELS` channels, in place."""
    editor, matrices = GraphEditor(model), build_transform_matrices(torch.float32)
    filter_transform, *transforms = (
        editor.add_constant(f"winograd/{name}", matrix.numpy())
        for name, matrix in zip(("filter", "patch", "tile"), matrices, strict=True)
    )
    for node in model.graph.node:
        if not _is_wide_3x3(editor, node):
            editor.nodes.append(node)
            continue
        x, weight, *bias = node.input
        out_channels, in_channels = editor.constants[weight].dims[:2]
        channels = dict(in_channels=in_channels, out_channels=out_channels)
        filters = f"{weight}/winograd"
        bias = bias or [editor.add_constant(f"{weight}/zeros", np.zeros(out_channels, np.float32))]
        editor.add_subgraph(_FILTER_GRAPH.format(**channels), [weight, filter_transform], [filters])
        inputs = [x, filters, *bias, *transforms]
        editor.add_subgraph(_CONVOLUTION_GRAPH.format(**channels), inputs, list(node.output))
    editor.commit()


def _is_wide_3x3(editor: GraphEditor, node: onnx.NodeProto) -> bool:
    if node.op_type != "Conv" or node.input[1] not in editor.constants:
        return False
    shape = tuple(editor.constants[node.input[1]].dims)
    is_wide = shape[2:] == (3, 3) and min(shape[:2]) >= MIN_CHANNELS
    return is_wide and _ATTRIBUTES.items() <= get_attributes(node).items()
