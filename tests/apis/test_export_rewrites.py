"""The rewritten operators against ONNX Runtime's own, and the lower precisions."""

import numpy as np
import pytest

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

HEADER = '<ir_version: 10, opset_import: ["" : 18]>'


def build_model(text, **shapes):
    model, generator = onnx.parser.parse_model(HEADER + text), np.random.default_rng(0)
    for name, shape in shapes.items():
        values = generator.normal(size=shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def run_model(model, **inputs):
    onnx.checker.check_model(model, full_check=True)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)[0]


def compute_relative_error(model, convert, **inputs):
    expected = run_model(model, **inputs)
    convert(model)
    actual = run_model(model, **inputs)
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max(initial=0) / np.abs(expected).max(initial=1e-9)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 8, 12), (3, 14, 14), (2, 5, 7)])
def test_winograd_matches_conv(shape):
    from swin_det.apis.export_winograd import rewrite_convolutions

    attributes = "<strides = [1, 1], dilations = [1, 1], pads = [1, 1, 1, 1], group = 1>"
    text = f"""graph (float[N, 128, H, W] x) => (float[N, 128, H, W] y) {{
        hidden = Conv {attributes} (x, first, bias)
        y = Conv {attributes} (hidden, second)
    }}"""
    model = build_model(text, first=(130, 128, 3, 3), bias=130, second=(128, 130, 3, 3))
    x = np.random.default_rng(1).normal(size=(shape[0], 128, *shape[1:])).astype(np.float32)
    assert compute_relative_error(model, rewrite_convolutions, x=x) < 2e-5
    assert "Conv" not in {node.op_type for node in model.graph.node}


@pytest.mark.parametrize(("count", "size"), [(0, (9, 9)), (1, (1, 1)), (60, (21, 34))])
def test_separable_pooling_matches_roi_align(count, size):
    """The RoIs include empty ones, and ones that are partly or wholly outside the map."""
    from swin_det.apis.export_roi_align import rewrite_roi_align

    model = build_model("""graph (float[1, 5, H, W] x, float[K, 4] rois, int64[K] images)
        => (float[K, 5, 7, 3] y) {
        y = RoiAlign <coordinate_transformation_mode = "half_pixel", mode = "avg",
            sampling_ratio = 0, output_height = 7, output_width = 3, spatial_scale = 0.25
        > (x, rois, images)
    }""")
    generator = np.random.default_rng(1)
    starts = generator.uniform(-size[0], 5 * size[0], (count, 2))
    rois = np.hstack([starts, starts + generator.uniform(0, 6 * size[0], (count, 2))])
    rois[1::9, 2:] = rois[1::9, :2]
    x = generator.normal(size=(1, 5, *size)).astype(np.float32)
    inputs = dict(x=x, rois=rois.astype(np.float32), images=np.zeros(count, np.int64))
    assert compute_relative_error(model, rewrite_roi_align, **inputs) < 1e-4
    assert "RoiAlign" not in {node.op_type for node in model.graph.node}


@pytest.mark.parametrize(
    ("precision", "max_error", "max_size"), [("int8", 0.04, 0.33), ("float16", 0.003, 0.52)]
)
def test_lower_precision_is_close_and_smaller(precision, max_error, max_size):
    from swin_det.apis.export_precision import convert_to_float16, convert_to_int8

    text = """graph (float[N, 16, 3, 3] image) => (float[N, 96] y) {
        maps = Conv (image, filters)
        rows = Flatten (maps)
        hidden = MatMul (rows, first)
        y = Gemm <transB = 1> (hidden, second, bias)
    }"""
    model = build_model(text, filters=(128, 16, 3, 3), first=(128, 200), second=(96, 200), bias=96)
    image = np.random.default_rng(1).normal(size=(20, 16, 3, 3)).astype(np.float32)
    converters = dict(float16=convert_to_float16, int8=lambda m: convert_to_int8(m, [image]))
    size = model.ByteSize()
    assert 1e-5 < compute_relative_error(model, converters[precision], image=image) < max_error
    assert model.ByteSize() < max_size * size
