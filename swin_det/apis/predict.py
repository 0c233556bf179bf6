"""`predict`: run a detector on files and directories, and write its results and drawings."""

import json
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from swin_det.apis import label_formats, output_files
from swin_det.apis.annotation_ids import AnnotationIds
from swin_det.apis.detections import Detections
from swin_det.apis.detector import Detector
from swin_det.apis.inputs import InputFile, InputImage, find_inputs, iter_images
from swin_det.apis.video import VideoWriter
from swin_det.data.prediction_files import DRAWINGS_DIRECTORY, PARTIAL_RESULTS_FILE, RESULTS_FILE
from swin_det.data.validation import raise_if_any
from swin_det.errors import ConfigError, DatasetError, format_suggestion
from swin_det.openmmlab.limits import MAX_LIMIT
from swin_det.utils.concurrency import map_in_threads
from swin_det.utils.files import reserve_outputs
from swin_det.utils.formatting import format_list

CSV_FILE = "predictions.csv"
LABELS_DIRECTORY = "labels"
FORMATS = ("csv", "yolo", "yolo-seg")

_YOLO_FORMATTERS = {
    "yolo": label_formats.format_yolo_boxes,
    "yolo-seg": label_formats.format_yolo_polygons,
}
_MAX_DRAWING_SIDE = 8192


@dataclass
class PredictSummary:
    """The outcome of `predict`.

    Attributes:
        results_path: The COCO results file.
        drawings_directory: The directory of drawings, or None if there are none.
        other_outputs: The CSV file and the directory of YOLO labels, if they were requested.
        image_count: The number of images that were processed. A page or a frame counts as one.
        detection_count: The number of entries in the results file.
        class_counts: By class name, the detections that reach `Detector.draw_threshold`.
        errors: A message for each input that could not be read and each file not written.
        notes: Messages about skipped files, unknown category ids, tiling and saturated limits.
    """

    results_path: Path
    drawings_directory: Path | None
    other_outputs: list[Path] = field(default_factory=list)
    image_count: int = 0
    detection_count: int = 0
    class_counts: Counter[str] = field(default_factory=Counter)
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def predict(
    detector: Detector,
    inputs: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    output_directory: str | os.PathLike[str],
    *,
    draw: bool = True,
    formats: Collection[str] = (),
    annotations: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    on_progress: Callable[[int, int], None] | None = None,
) -> PredictSummary:
    """Detect objects in image and video files, and write `predictions.json` and `drawn/`.

    Decoding, the model, drawing and writing overlap, with a bounded number of images in memory.
    An unreadable file is reported in the summary and does not stop the others.

    Args:
        detector: The detector to run.
        inputs: Files, and directories to search recursively.
        output_directory: Where to write. It is created if necessary.
        draw: Whether to write each image and video with its detections drawn on it.
        formats: Further outputs, from `FORMATS`. They have the detections that are drawn.
        annotations: A COCO file whose image and category ids the results get. Inputs that it does
            not list are skipped.
        overwrite: Whether to replace outputs that came from other images, weights or options.
        on_progress: Called after each image, with the finished and the expected count.
    """
    listing = find_inputs([inputs] if isinstance(inputs, str | os.PathLike) else inputs)
    files, ids = listing.files, None
    if annotations is not None:
        ids = AnnotationIds(Path(annotations), files, detector.classes)
        files = [file for file in files if file.name in ids.image_ids]
        listing.notes += ids.notes
    elif None in detector.category_ids:
        listing.notes.append(
            "entries have a category_name and no category_id where neither the checkpoint nor the "
            "config's annotation file has the class's id"
        )
    directory = Path(output_directory)
    writer = _ResultWriter(directory, draw, _validate_formats(formats, files), ids, overwrite)
    summary, paths = writer.summary, {file.name: file.path for file in files}
    summary.errors, summary.notes = listing.errors, listing.notes
    output_paths = writer.list_outputs(files)
    csv_paths = [directory / CSV_FILE] if "csv" in formats else []
    output_files.check_inputs_not_overwritten(
        paths.values(), [summary.results_path, *csv_paths, *output_paths]
    )
    run_inputs = [detector.describe_state(), paths, ids and vars(ids)]
    expected_count = sum(file.image_count for file in files)
    try:
        with reserve_outputs(summary.results_path, run_inputs, overwrite, output_paths):
            with writer.open_files(detector.classes):
                results = detector.detect_inputs(iter_images(files), writer.render, draw)
                with closing(map_in_threads(writer.append_frame, results, 1)) as finished:
                    for count, (image, result) in enumerate(finished, 1):
                        writer.record(count, image, result)
                        if on_progress is not None:
                            on_progress(count, max(count, expected_count))
                if summary.image_count == 0:
                    raise DatasetError("\n".join(["No image could be read.", *summary.errors]))
            (directory / PARTIAL_RESULTS_FILE).replace(summary.results_path)
    except OSError as error:
        raise ConfigError(f"Cannot write to {directory}: {error.strerror or error}.") from None
    summary.notes += writer.describe_adjustments()
    if overwrite and (stale_names := _find_stale_outputs(summary)):
        summary.notes.append(f"left from an earlier run: {format_list(stale_names)}")
    return summary


def _find_stale_outputs(summary: PredictSummary) -> list[str]:
    """Return the names of the optional outputs that exist, but that this run did not write."""
    written = {summary.drawings_directory, *summary.other_outputs}
    paths = map(summary.results_path.with_name, (DRAWINGS_DIRECTORY, CSV_FILE, LABELS_DIRECTORY))
    return [path.name for path in paths if path.exists() and path not in written]


def _validate_formats(formats: Collection[str], files: list[InputFile]) -> set[str]:
    for name in formats:
        if name not in FORMATS:
            raise ConfigError(f"Unknown format {name!r}. {format_suggestion(name, FORMATS)}")
    if yolo_formats := _YOLO_FORMATTERS.keys() & formats:
        if len(yolo_formats) > 1:
            raise ConfigError("yolo and yolo-seg write the same files. Choose one.")
        name_counts = Counter(map(output_files.get_label_name, files))
        raise_if_any(
            "inputs that differ only in their suffix would share a YOLO label file",
            [name for name, count in name_counts.items() if count > 1],
            "Rename them, or predict on them separately.",
        )
    return set(formats)


@dataclass
class _ImageResult:
    detections: Detections  # without the pixels
    frame: np.ndarray | None = None  # a video's drawing
    errors: list[str | None] = field(default_factory=list)


class _ResultWriter:
    """Writes `predict`'s outputs, and fills in its summary."""

    def __init__(
        self,
        directory: Path,
        draw: bool,
        formats: set[str],
        ids: AnnotationIds | None,
        overwrite: bool,
    ) -> None:
        drawings_directory = directory / DRAWINGS_DIRECTORY if draw else None
        self.summary = PredictSummary(directory / RESULTS_FILE, drawings_directory)
        self._directory, self._ids, self._overwrite = directory, ids, overwrite
        self._format_labels = next(filter(None, map(_YOLO_FORMATTERS.get, formats)), None)
        self._csv_path = directory / CSV_FILE if "csv" in formats else None
        self._json = output_files.JsonArrayWriter(directory / PARTIAL_RESULTS_FILE)
        self._csv: IO[str] | None = None
        self._video: VideoWriter | None = None
        self._names_by_adjustment: dict[str, dict[str, None]] = {}

    def list_outputs(self, files: list[InputFile]) -> list[Path]:
        """Return the files, other than the results and the editable ones, that are replaced."""
        paths = [self._directory / PARTIAL_RESULTS_FILE]
        if directory := self.summary.drawings_directory:
            paths += [directory / n for f in files for n in output_files.iter_drawing_names(f)]
        return paths

    def open_files(self, classes: tuple[str, ...]) -> ExitStack:
        """Return a context in which results can be written."""
        open_editable = partial(
            output_files.open_editable, overwrite=self._overwrite, errors=self.summary.errors
        )
        with ExitStack() as stack:
            stack.enter_context(closing(self._json))
            stack.callback(self._close_video)
            if self._csv_path:
                self._csv = stack.enter_context(open_editable(self._csv_path))
                self._csv.write(label_formats.format_csv_header())
                self.summary.other_outputs.append(self._csv_path)
            if self._format_labels:
                with open_editable(self._directory / "data.yaml") as file:
                    file.write(label_formats.format_yolo_classes(classes))
                self.summary.other_outputs.append(self._directory / LABELS_DIRECTORY)
            return stack.pop_all()

    def render(self, image: InputImage, detections: Detections) -> _ImageResult:
        """Draw one image, and write the files that are its own. It is thread-safe."""
        result, position = _ImageResult(replace(detections, image=image.file.path)), image.position
        if (directory := self.summary.drawings_directory) and image.file.is_video:
            result.frame = np.asarray(detections.draw())
        elif directory:
            path = directory / output_files.get_drawing_name(image.file, position.get("page"))
            drawing = detections.draw(max_side=_MAX_DRAWING_SIDE)
            result.errors.append(output_files.save_drawing(drawing, path))
        if self._format_labels:
            number = position.get("page", position.get("frame"))
            path = (
                self._directory / LABELS_DIRECTORY / output_files.get_label_name(image.file, number)
            )
            with output_files.open_editable(path, self._overwrite, result.errors) as file:
                file.write(self._format_labels(detections.filter()))
        return result

    def append_frame(
        self, item: tuple[InputImage, _ImageResult | None]
    ) -> tuple[InputImage, _ImageResult | None]:
        """Encode a frame's drawing, and return `item`. Call it in order, from one thread."""
        image, result = item
        if result and result.frame is not None and self.summary.drawings_directory:
            path = self.summary.drawings_directory / output_files.get_drawing_name(image.file)
            if self._video is None or self._video.path != path:
                self._close_video()
                self._video = VideoWriter(path)
            self._video.write_frame(result.frame, image.position["time"])
        return item

    def record(self, number: int, image: InputImage, result: _ImageResult | None) -> None:
        """Append the results of the image with this running `number`."""
        summary, name = self.summary, image.file.name
        summary.errors += filter(None, [image.error, *(result.errors if result else ())])
        if result is None:
            return
        detections, image_id = result.detections, self._ids.image_ids[name] if self._ids else number
        if self._ids:
            detections = replace(detections, category_ids=self._ids.category_ids)
        self._json.append([*map(json.dumps, detections.to_coco(image_id, file_name=name))])
        objects = detections.filter()
        if self._csv:
            self._csv.write(label_formats.format_csv_rows(objects, name, image.position))
        summary.image_count += 1
        summary.detection_count += len(detections)
        summary.class_counts.update(objects.names)
        if size := detections.tile_size:
            self._add_adjustment(f"predicted in overlapping tiles of {size}×{size} pixels", name)
        elif size is not None:
            self._add_adjustment("large and predicted whole, with no sign of a wider scene", name)
        if detections.is_saturated:
            text = f"objects may be missing, since even {MAX_LIMIT:,} candidates are too few"
            self._add_adjustment(f"{text}. Set a smaller --tile-size for", name)

    def describe_adjustments(self) -> list[str]:
        """Return a note for each way in which some inputs were treated differently."""
        return [
            f"{text} ({len(names):,}): {format_list([*map(repr, names)])}"
            for text, names in self._names_by_adjustment.items()
        ]

    def _add_adjustment(self, text: str, name: str) -> None:
        self._names_by_adjustment.setdefault(text, {})[name] = None

    def _close_video(self) -> None:
        if self._video is not None:
            self._video.close()
