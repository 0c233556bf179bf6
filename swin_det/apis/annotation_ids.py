"""The ids of an annotation file, for results that pycocotools can load against it."""

from collections.abc import Sequence
from pathlib import Path

from swin_det.apis.inputs import InputFile
from swin_det.data import read_annotations
from swin_det.data.discovery import find_evaluation_source
from swin_det.data.image_files import AMBIGUOUS, match_names
from swin_det.data.validation import raise_if_any, report_problem
from swin_det.errors import DatasetError


class AnnotationIds:
    """Matches input files to the annotated images by path suffix, and classes by name.

    Attributes:
        image_ids: By `InputFile.name`, for the files that the annotations list.
        category_ids: By label. A class that the annotations lack gets an unused id.
        notes: A message about the other files.
    """

    def __init__(self, path: Path, files: Sequence[InputFile], classes: Sequence[str]) -> None:
        annotations = read_annotations(find_evaluation_source(path))
        paths = {file.name: file.path.as_posix() for file in files}
        targets = list(annotations.images.names)
        rows_by_path = match_names(paths.values(), targets, allow_renamed_directories=True)
        rows = {name: rows_by_path[file_path] for name, file_path in paths.items()}
        raise_if_any(
            f"inputs that match several images in {path}, or share one",
            [repr(name) for name, row in rows.items() if row == AMBIGUOUS],
            "Predict on that file's images only.",
        )
        images = annotations.images
        self.image_ids = {name: images.get_id(row) for name, row in rows.items() if row >= 0}
        if not self.image_ids:
            raise DatasetError(f"{path} lists none of the inputs. Pass their own annotations.")
        self.category_ids = annotations.categories.get_ids(classes)
        skipped = [repr(name) for name in rows if name not in self.image_ids]
        problems = report_problem(f"skipped inputs that {path} does not list", skipped)
        self.notes = [problem.text for problem in problems]
