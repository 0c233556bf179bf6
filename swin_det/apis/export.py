"""Export a detector, or its backbone, as one ONNX file with dynamic height and width."""

import json
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxscript.optimizer
import torch
from google.protobuf.message import DecodeError
from torch import Tensor, nn
from torch.export import Dim

from swin_det import __version__
from swin_det.apis.detections import ImageLike, load_pixels
from swin_det.apis.detector import Detector
from swin_det.apis.export_accuracy import ExportData
from swin_det.apis.export_precision import convert_to_float16, convert_to_int8
from swin_det.apis.export_preprocess import PreprocessGraph
from swin_det.apis.export_roi_align import rewrite_roi_align
from swin_det.apis.export_winograd import rewrite_convolutions
from swin_det.apis.verify_export import THRESHOLD_NAME, verify_backbone, verify_detector
from swin_det.errors import ConfigError, format_suggestion
from swin_det.models import SwinBackbone
from swin_det.openmmlab.limits import get_test_config
from swin_det.openmmlab.models.export_graph import DetectorGraph
from swin_det.utils.files import build_overwrite_error, compute_fingerprint, write_atomically

OPSET = 20  # The first with a Gelu operator.
PRECISIONS = ("float32", "float16", "int8")

_MAX_FOLDED_NUMEL = 2**20


def export_detector(
    detector: Detector,
    path: str | os.PathLike[str],
    images: Sequence[ImageLike] = (),
    *,
    precision: str = "float32",
    data: str | os.PathLike[str] | None = None,
    optimize_for_cpu: bool = True,
    overwrite: bool = False,
) -> str:
    """Export a whole detector, from resizing to NMS, and verify it in ONNX Runtime.

    Args:
        detector: A detector on the CPU, in float32. Its threshold, image size and limits become
            constants.
        path: The `.onnx` file. It is written only if the verification passes.
        images: Images to verify on, in addition to synthetic ones.
        precision: One of `PRECISIONS`. The float32 graph is verified, and then converted.
        data: A dataset, for a lower precision: to calibrate on, and to measure the change in AP.
        optimize_for_cpu: Whether to replace 3×3 convolutions and RoiAlign with operators that are
            faster in ONNX Runtime on a CPU. A float16 file, which is for GPUs, never has those.
        overwrite: Whether to replace a file that came from other weights or options.

    Returns:
        Text that reports the verification, and any change in AP.
    """
    _check_exportable(detector)
    graph, preprocess = DetectorGraph(detector.model), _build_preprocess_graph(detector)
    arrays = [load_pixels(image, detector.pixel_format)[0] for image in images]
    export_data = _open_data(detector, precision, data)
    options = precision, optimize_for_cpu, data and os.path.abspath(data)
    fingerprint = compute_fingerprint(["detector", detector.describe_state(), options])
    with _write_output(Path(path), fingerprint, overwrite) as temporary_path:
        model = _convert_detector(preprocess, graph)
        test_config = get_test_config(detector.model)
        _freeze_input(model, THRESHOLD_NAME, test_config["score_thr"])
        if optimize_for_cpu and precision != "float16":
            rewrite_convolutions(model)
            rewrite_roi_align(model)
        _name_axes(model.graph.input, {0: "height", 1: "width"})
        _name_axes(model.graph.output, {0: "detections"})
        metadata = dict(
            classes=detector.classes,
            category_ids=detector.category_ids,
            pixel_format=detector.pixel_format.to_config(),
            mask_threshold=test_config.get("mask_thr_binary", 0.5),
            max_detections=test_config["max_per_img"],
            precision=precision,
            best_threshold=detector.best_threshold,
            tile_size=detector.tile_size or None,
        )
        _save_model(model, temporary_path, fingerprint, metadata)
        report = verify_detector(temporary_path, detector, arrays)
        if export_data is None:
            return report
        float32_ap = export_data.measure_ap(temporary_path)
        if precision == "int8":
            convert_to_int8(model, export_data.iter_calibration_images())
        else:
            convert_to_float16(model)
        _save_model(model, temporary_path, fingerprint, metadata)
        change = export_data.describe_change(float32_ap, export_data.measure_ap(temporary_path))
        return f"{report} in float32. {precision} changes {change}"


def export_backbone(
    detector: Detector, path: str | os.PathLike[str], *, overwrite: bool = False
) -> str:
    """Export the backbone, from normalized `(N, C, H, W)` images to a feature map for each stage.

    The arguments and the return value are those of `export_detector`.
    """
    _check_exportable(detector)
    backbone = detector.model.backbone
    fingerprint = compute_fingerprint(["backbone", detector.describe_state()])
    with _write_output(Path(path), fingerprint, overwrite) as temporary_path:
        example = torch.zeros(2, backbone.patch_embed.projection.in_channels, 453, 517)
        output_names = [f"stage{index}" for index in backbone.out_indices]
        dynamic_axes = dict.fromkeys((0, 2, 3), Dim.DYNAMIC)
        model = _convert_module(backbone, {"images": (example, dynamic_axes)}, output_names)
        _name_axes(model.graph.input, {0: "batch", 2: "height", 3: "width"})
        for name, output in zip(output_names, model.graph.output, strict=True):
            _name_axes([output], {0: "batch", 2: f"{name}_rows", 3: f"{name}_columns"})
        metadata = dict(channels=backbone.channels, strides=backbone.strides)
        _save_model(model, temporary_path, fingerprint, metadata)
        return verify_backbone(temporary_path, backbone)


def _check_exportable(detector: Detector) -> None:
    if detector.device.type != "cpu" or detector.precision != "float32":
        raise ConfigError("Export from a Detector with device='cpu' and precision='float32'.")
    if not isinstance(detector.model.backbone, SwinBackbone):
        raise ConfigError(
            f"{type(detector.model.backbone).__name__} cannot be exported with a dynamic image "
            "size. Use a config whose backbone is type='SwinBackbone': it loads the same weights."
        )


def _open_data(
    detector: Detector, precision: str, data: str | os.PathLike[str] | None
) -> ExportData | None:
    if precision not in PRECISIONS:
        hint = format_suggestion(str(precision), PRECISIONS)
        raise ConfigError(f"Unknown export precision {precision!r}. {hint}")
    if (data is None) != (precision == "float32"):
        raise ConfigError(
            "--precision float16 and int8 need --data DIR, a dataset to calibrate on and to "
            "measure the change in AP. float32 takes none."
        )
    return None if data is None else ExportData(data, detector)


def _build_preprocess_graph(detector: Detector) -> PreprocessGraph:
    resize = detector.pipeline.get_bilinear_resize()
    if resize is None:
        raise ConfigError(
            "export needs a test pipeline whose only transform is a bilinear Resize to a scale, "
            f"but this one has {detector.pipeline.transforms}. Try --backbone-only."
        )
    preprocessor = detector.model.data_preprocessor
    return PreprocessGraph(resize.scale, resize.keep_ratio, preprocessor, detector.pixel_format)


def _convert_detector(preprocess: PreprocessGraph, graph: DetectorGraph) -> onnx.ModelProto:
    """Trace the two graphs separately, so that no shape in the network depends on tensor values."""
    shared_names = ["batch", "size", "scale"]
    pixel_format = preprocess.pixel_format
    dtype = torch.uint8 if pixel_format.is_rgb8 else torch.float32
    image = torch.zeros(480, 600, pixel_format.band_count, dtype=dtype)
    batch = torch.zeros(1, pixel_format.channel_count, 480, 608)
    image_input = {"image": (image, {0: Dim.DYNAMIC, 1: Dim.DYNAMIC})}
    front = _convert_module(preprocess, image_input, shared_names)
    network_inputs = {
        "batch": (batch, {2: Dim.DYNAMIC, 3: Dim.DYNAMIC}),
        "size": (torch.tensor([600.0, 480.0]), None),
        "scale": (torch.ones(2), None),
        THRESHOLD_NAME: (torch.tensor(0.05), None),
    }
    network = _convert_module(graph, network_inputs, graph.output_names)
    front = onnx.compose.add_prefix(front, "preprocess/", rename_inputs=False)
    for model in (front, network):
        del model.metadata_props[:]
    return onnx.compose.merge_models(front, network, [(f"preprocess/{n}", n) for n in shared_names])


def _convert_module(
    module: nn.Module, inputs: dict[str, tuple[Tensor, Any]], output_names: list[str]
) -> onnx.ModelProto:
    """Convert `module` to ONNX. `inputs` maps each name to an example and its dynamic axes."""
    examples, dynamic_shapes = zip(*inputs.values(), strict=True)
    with torch.no_grad(), _suppress_warnings():
        program = torch.export.export(module.eval(), examples, dynamic_shapes=dynamic_shapes)
        onnx_program = torch.onnx.export(
            program,
            input_names=list(inputs),
            output_names=output_names,
            opset_version=OPSET,
            verbose=False,
        )
        assert onnx_program is not None
        # A weight that the graph reshapes must become a constant, or it would keep its precision.
        onnxscript.optimizer.optimize(
            onnx_program.model,
            input_size_limit=_MAX_FOLDED_NUMEL,
            output_size_limit=_MAX_FOLDED_NUMEL,
        )
    model = onnx_program.model_proto
    for node in model.graph.node:  # The metadata has stack traces with local paths.
        del node.metadata_props[:]
    return model


def _freeze_input(model: onnx.ModelProto, name: str, value: float) -> None:
    """Turn an input into an initializer, which the verification can override by name."""
    model.graph.input.remove(next(entry for entry in model.graph.input if entry.name == name))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(value, np.float32), name))


def _name_axes(values: Any, names: dict[int, str]) -> None:
    for value in values:
        for axis, name in names.items():
            value.type.tensor_type.shape.dim[axis].dim_param = name


def _save_model(
    model: onnx.ModelProto, path: Path, fingerprint: str, metadata: dict[str, Any]
) -> None:
    model.producer_name, model.producer_version = "swin-det", __version__
    model.doc_string = fingerprint
    # The two traces reuse symbol names, and a runtime would assume that those sizes are equal.
    del model.graph.value_info[:]
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    onnx.save(model, path, format="protobuf")


@contextmanager
def _write_output(path: Path, fingerprint: str, overwrite: bool) -> Iterator[Path]:
    """Like `write_atomically`, but keep an existing file that has another fingerprint."""

    def check_replaceable() -> None:
        if path.exists() and not overwrite and _read_fingerprint(path) != fingerprint:
            raise build_overwrite_error(path)

    try:
        check_replaceable()
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            temporary_path.touch()  # Fail now if the directory is not writable.
            yield temporary_path
            check_replaceable()  # Another export may have finished in the meantime.
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None


def _read_fingerprint(path: Path) -> str | None:
    try:
        return onnx.load_model_from_string(path.read_bytes()).doc_string
    except DecodeError:
        return None


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """The exporters warn about their own internals. The verification checks the result."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous_level)
