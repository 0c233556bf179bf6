"""Rewriting an ONNX graph's RoiAlign as two small matrix multiplications for each RoI.

Bilinear sampling and averaging are separable by axis. ONNX Runtime's CPU operator instead reads
four scattered values for every sample of every channel.
"""

import onnx

from swin_det.apis.export_graph_editor import GraphEditor, get_attributes

_ATTRIBUTES = dict(coordinate_transformation_mode=b"half_pixel", mode=b"avg", sampling_ratio=0)

# For one axis: each bin's weight on each of the map's L pixels, and the pixels that a RoI reads.
# There is one extra, empty RoI, so that no operator sees zero RoIs.
_AXIS_GRAPH = """
axis (float[N, C, H, W] x, float[K, 4] rois)
=> (float[K1, P, L] weights, int64[K1, 1] first, int64[K1, 1] stop) <
    float scale = {{{scale}}}, float bin_count = {{{bin_count}.0}}, float zero = {{0.0}},
    float half = {{0.5}}, float one = {{1.0}}, float minus_one = {{-1.0}},
    int64 map_axis = {{{map_axis}}}, int64 start_column = {{{start_column}}},
    int64 end_column = {{{end_column}}}, int64 step = {{1}}, int64[1] last = {{-1}},
    int64[2] inner = {{1, 2}}, int64[4] extra_row = {{0, 0, 1, 0}}
> {{
    map_shape = Shape (x)
    length = Gather (map_shape, map_axis)
    limit = Cast <to = 1> (length)
    last_pixel = Sub (limit, one)
    padded_rois = Pad (rois, extra_row)
    scaled_rois = Mul (padded_rois, scale)
    centered_rois = Sub (scaled_rois, half)
    start_list = Gather <axis = 1> (centered_rois, start_column)
    end_list = Gather <axis = 1> (centered_rois, end_column)
    starts = Unsqueeze (start_list, inner)
    ends = Unsqueeze (end_list, inner)
    sides = Sub (ends, starts)
    bin_sides = Div (sides, bin_count)
    sample_counts = Ceil (bin_sides)
    divisors = Max (sample_counts, one)
    max_count = ReduceMax <keepdims = 0> (divisors)

    samples = Range (zero, max_count, one)
    bin_list = Range (zero, bin_count, one)
    bins = Unsqueeze (bin_list, last)
    sample_centers = Add (samples, half)
    fractions = Div (sample_centers, divisors)
    bin_offsets = Add (bins, fractions)
    offsets = Mul (bin_offsets, bin_sides)
    positions = Add (starts, offsets)
    is_sampled = Less (samples, sample_counts)
    is_after_start = GreaterOrEqual (positions, minus_one)
    is_before_end = LessOrEqual (positions, limit)
    is_inside = And (is_after_start, is_before_end)
    is_used = And (is_inside, is_sampled)
    used = Cast <to = 1> (is_used)
    sample_weights = Div (used, divisors)

    bounded = Min (positions, ends)
    clipped = Clip (bounded, zero, last_pixel)
    lower = Floor (clipped)
    upper = Ceil (clipped)
    upper_fractions = Sub (clipped, lower)
    upper_weights = Mul (upper_fractions, sample_weights)
    lower_weights = Sub (sample_weights, upper_weights)
    pixels = Concat <axis = 2> (lower, upper)
    indices = Cast <to = 7> (pixels)
    updates = Concat <axis = 2> (lower_weights, upper_weights)
    bin_shape = Shape <end = 2> (indices)
    length_list = Unsqueeze (length, last)
    weight_shape = Concat <axis = 0> (bin_shape, length_list)
    zeros = ConstantOfShape (weight_shape)
    weights = ScatterElements <axis = 2, reduction = "add"> (zeros, indices, updates)
    flat_indices = Flatten (indices)
    first = ReduceMin (flat_indices, last)
    highest = ReduceMax (flat_indices, last)
    stop = Add (highest, step)
}}
"""
_POOLING_GRAPH = """
pooling (
    float[N, C, H, W] x, float[K1, P, H] y_weights, int64[K1, 1] tops, int64[K1, 1] bottoms,
    float[K1, Q, W] x_weights, int64[K1, 1] lefts, int64[K1, 1] rights
) => (float[K, C, P, Q] y) <int64[1] origin = {0}, int64[1] last = {-1}> {
    channels_last = Transpose <perm = [0, 2, 3, 1]> (x)
    pixels = Squeeze (channels_last, origin)
    all_starts = Concat <axis = 1> (tops, lefts)
    all_stops = Concat <axis = 1> (bottoms, rights)
    count_list = Shape <end = 1> (tops)
    roi_count = Squeeze (count_list)
    channel_count = Shape <start = 1, end = 2> (x)
    bin_count = Shape <start = 1, end = 2> (y_weights)
    row_shape = Concat <axis = 0> (bin_count, last, channel_count)
    pooled = Loop (roi_count, "") <
        body = pool_roi (int64 index, bool condition) => (bool keeps_going, float[P, Q, C] bins)
        <int64[2] matrix = {0, -1}, int64[1] columns = {1}> {
            keeps_going = Identity (condition)
            starts = Gather (all_starts, index)
            stops = Gather (all_stops, index)
            top, left = Split <num_outputs = 2> (starts)
            bottom, right = Split <num_outputs = 2> (stops)
            window = Slice (pixels, starts, stops)
            flat_window = Reshape (window, matrix)
            all_y_weights = Gather (y_weights, index)
            all_x_weights = Gather (x_weights, index)
            window_y_weights = Slice (all_y_weights, top, bottom, columns)
            window_x_weights = Slice (all_x_weights, left, right, columns)
            flat_rows = MatMul (window_y_weights, flat_window)
            rows = Reshape (flat_rows, row_shape)
            bins = MatMul (window_x_weights, rows)
        }
    >
    kept = Slice (pooled, origin, last)
    y = Transpose <perm = [0, 3, 1, 2]> (kept)
}
"""


def rewrite_roi_align(model: onnx.ModelProto) -> None:
    """Replace each aligned, adaptive RoiAlign of a graph whose batch is one image, in place."""
    editor = GraphEditor(model)
    for node in model.graph.node:
        if node.op_type != "RoiAlign" or not _ATTRIBUTES.items() <= get_attributes(node).items():
            editor.nodes.append(node)
            continue
        attributes, (x, rois, _), (output,) = get_attributes(node), node.input, node.output
        pooling_inputs = [x]
        for size_name, map_axis, column in (("output_height", 2, 1), ("output_width", 3, 0)):
            text = _AXIS_GRAPH.format(
                scale=f"{attributes['spatial_scale']:.12f}",
                bin_count=attributes[size_name],
                map_axis=map_axis,
                start_column=column,
                end_column=column + 2,
            )
            outputs = [f"{output}/{size_name}/{name}" for name in ("weights", "first", "stop")]
            editor.add_subgraph(text, [x, rois], outputs)
            pooling_inputs += outputs
        editor.add_subgraph(_POOLING_GRAPH, pooling_inputs, [output])
    editor.commit()
