"""What the readers of per-image label files share: listing, pairing and building annotations."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from swin_det.data.annotations import SPLITS, Annotations, SplitSource, normalize_class_name
from swin_det.data.formats.coco import build_annotations
from swin_det.data.image_files import match_names
from swin_det.data.images import IMAGE_SUFFIXES, Size
from swin_det.data.json_files import Record
from swin_det.data.packed import PackedSegmentations, PackedStrings
from swin_det.data.prediction_files import is_drawings_directory
from swin_det.data.validation import Problem
from swin_det.errors import DatasetError
from swin_det.utils.files import walk_directory

Candidates = dict[str, list[SplitSource]]  # by split name, or by UNSPLIT

UNSPLIT = "unsplit"
IGNORED_PREFIXES = (".", "__MACOSX", "work_dirs")
SPLITS_BY_ALIAS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing", "test-dev"), "test"),
    **dict.fromkeys(
        ("default", "result", "annotations", "_annotations.coco", "instances"), UNSPLIT
    ),
}
_SPLIT_PATTERN = re.compile(
    r"(?:instances_|image_info_|annotations?_)?(?P<alias>.*?)_?(?P<year>\d{4})?", re.DOTALL
)
# Directories that separate labels from images, and say nothing about which image is meant.
_ROLE_PATTERN = re.compile(
    r"(annotation|ann|label|mask|xml|json|image|img|jpegimage)s?", re.IGNORECASE
)
_SNIFFED_FILE_COUNT = 20
_SNIFFED_BYTES = 2**16


def parse_split_name(name: str) -> tuple[str | None, str]:
    """Return the split and the year in a file stem or directory name such as `train2017`."""
    match = _SPLIT_PATTERN.fullmatch(name.lower())
    return (SPLITS_BY_ALIAS.get(match["alias"]), match["year"] or "") if match else (None, "")


def get_directory_split(path: str) -> str:
    """Return the split that a relative path's directories name, or else "train"."""
    splits = (parse_split_name(part)[0] for part in path.split("/")[:-1])
    return next((split for split in splits if split in SPLITS), "train")


def list_files(root: Path, visited: list[str] | None = None) -> list[str]:
    """Return the relative paths of the files under `root`. Directories are added to `visited`."""
    paths = []
    for directory, subdirectories, file_names in walk_directory(root):
        subdirectories[:] = [
            name
            for name in subdirectories
            if not (name.startswith(IGNORED_PREFIXES) or is_drawings_directory(directory / name))
        ]
        prefix = "".join(f"{part}/" for part in directory.relative_to(root).parts)
        paths += [prefix + name for name in file_names]
        if visited is not None:
            visited.append(str(directory))
    return paths


def filter_by_suffix(paths: Iterable[str], suffixes: Iterable[str] = IMAGE_SUFFIXES) -> list[str]:
    """Return the paths that have one of the lowercase `suffixes`, in any letter case."""
    endings = tuple(suffixes)
    return [path for path in paths if path.lower().endswith(endings)]


def contains_pattern(paths: Iterable[Path], pattern: bytes) -> bool:
    """Return whether an ASCII pattern is near the start or end of any of the first few files."""
    for path in islice(filter(Path.is_file, paths), _SNIFFED_FILE_COUNT):
        try:
            with path.open("rb") as file:
                content = file.read(_SNIFFED_BYTES)
                file.seek(max(file.tell(), path.stat().st_size - _SNIFFED_BYTES))
                content += file.read()
        except OSError as error:
            raise DatasetError(f"cannot read {path}: {error.strerror}.") from None
        if re.search(pattern, content.replace(b"\0", b"")):  # UTF-16 pads ASCII with zeros.
            return True
    return False


def build_candidates(root: Path, format_name: str, splits: Iterable[str]) -> Candidates:
    """Return one source per split, for a format that reads all splits from `root`."""
    return {split: [SplitSource(root, root, None, format_name, split)] for split in set(splits)}


def read_bytes(path: str | Path, max_bytes: int) -> bytes:
    """Return a file's content, or raise a `DatasetError` if it is unreadable or too large."""
    try:
        with open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > max_bytes:
                raise DatasetError(f"{path} is above the limit of {max_bytes // 2**20} MiB.")
            return file.read()
    except OSError as error:
        raise DatasetError(f"cannot read {path}: {error.strerror}.") from None
    except ValueError:
        raise DatasetError(f"{str(path)!r} is not a valid path.") from None


def read_text(path: str | Path, max_bytes: int) -> str:
    """Like `read_bytes`, for UTF-8 or UTF-16 text with or without a byte-order mark."""
    content = read_bytes(path, max_bytes)
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise DatasetError(
            f"{path} is not UTF-8 or UTF-16 text (byte {error.start:,}). Save it as UTF-8."
        ) from None


class AnnotationBuilder:
    """Collects one source's images, instances and problems as COCO records.

    Attributes:
        dependencies: The files and directories whose modification makes the result stale.
    """

    def __init__(self, source: SplitSource) -> None:
        self.source = source
        self.dependencies = [str(source.annotations)]
        self._images: list[Record] = []
        self._records: list[Record] = []
        self._segmentations = PackedSegmentations(str(source.annotations))
        self._subjects: defaultdict[tuple[str, bool], list[str]] = defaultdict(list)
        self._fatal_problems: list[Problem] = []

    def list_files(self, root: Path) -> list[str]:
        """Return `list_files(root)`, and depend on its directories."""
        return list_files(root, self.dependencies)

    def add_image(self, name: str, size: Size) -> None:
        """Start an image. `name` is relative to `source.images`; `size` is 0 where unknown."""
        image_id, (width, height) = len(self._images) + 1, size
        self._images.append(dict(id=image_id, file_name=name, width=width, height=height))

    def add_instance(
        self, category: int | str, box: Any = None, segmentation: Any = None, crowd: bool = False
    ) -> None:
        """Add an instance to the last image, by class index or name, with an xywh box or a mask."""
        record = {"image_id": len(self._images), "category_id": category, "bbox": box}
        if segmentation is not None:
            record["segmentation"] = self._segmentations.add(segmentation)
        if crowd:
            record["iscrowd"] = 1
        self._records.append(record)

    def report(self, summary: str, subject: str, blocking: bool = True) -> None:
        """Record one occurrence of a problem."""
        self._subjects[summary, blocking].append(subject)

    def report_fatal(self, summary: str) -> None:
        """Record a problem that `skip_bad` cannot skip."""
        summary = f"{self.source.annotations}: {summary}"
        self._fatal_problems.append(Problem(summary, blocking=True, fatal=True))

    @contextmanager
    def reading(self, path: str | Path) -> Iterator[None]:
        """Depend on a label file. If the body raises, report it and drop what it has added."""
        self.dependencies.append(str(path))
        image_count, record_count = len(self._images), len(self._records)
        try:
            yield
        except DatasetError as error:
            del self._images[image_count:], self._records[record_count:]
            self.report("images whose label file or header is invalid", str(error).rstrip("."))

    def build(self, names_by_index: dict[int, str] | None = None) -> Annotations:
        """Return the annotations. Without `names_by_index`, classes are numbered alphabetically."""
        if names_by_index is None:
            names = {item["category_id"] for item in self._records}
            names_by_index = dict(enumerate(sorted(set(map(normalize_class_name, names))), 1))
            indices = {name: index for index, name in names_by_index.items()}
            indices = {name: indices[normalize_class_name(name)] for name in names}
            for record in self._records:
                record["category_id"] = indices[record["category_id"]]
        path = self.source.annotations
        categories = [dict(id=index, name=name) for index, name in names_by_index.items()]
        problems = self._fatal_problems + [
            Problem(f"{path}: {summary}", tuple(subjects), blocking)
            for (summary, blocking), subjects in self._subjects.items()
        ]
        annotations = build_annotations(
            path, self._images, categories, self._records, self._segmentations, problems
        )
        return replace(annotations, dependencies=PackedStrings(self.dependencies))


def get_pairing_key(path: str) -> str:
    """Return the same key for `train/labels/a.xml` and `train/images/a.jpg`: `train/a`."""
    *directories, stem = os.path.splitext(path)[0].split("/")
    return "/".join([*(part for part in directories if not _ROLE_PATTERN.fullmatch(part)), stem])


class ImagePairing:
    """Finds the image of each label file, by their paths or else by the name that a file declares.

    Args:
        builder: Receives the problems.
        labels: All label files, relative to `source.annotations`.
        images: All images, relative to `source.images`.
        get_key: Maps a path to the key that its partner shares.
    """

    def __init__(
        self,
        builder: AnnotationBuilder,
        labels: Sequence[str],
        images: Sequence[str],
        get_key: Callable[[str], str] = get_pairing_key,
    ) -> None:
        self._builder = builder
        keys = {label: get_key(label) for label in labels}
        is_flat = all(len(set(map(os.path.dirname, paths))) == 1 for paths in (labels, images))
        matches = match_names(keys.values(), list(map(get_key, images)), is_flat)
        self._images = {label: images[i] for label, key in keys.items() if (i := matches[key]) >= 0}
        paired = set(self._images.values())
        self._unpaired = {
            get_pairing_key(image) + os.path.splitext(image)[1]: image
            for image in images
            if image not in paired
        }
        self._directories: set[str] = set()

    def find_image(self, label: str, declared_name: str = "") -> str | None:
        """Return the label file's image. If there is none, report that and return None."""
        image, source = self._images.get(label), self._builder.source
        declared_name = declared_name.replace("\\", "/")
        for name in (declared_name, os.path.basename(declared_name)):
            if name and not image:
                path = os.path.relpath((source.annotations / label).parent / name, source.images)
                key = get_pairing_key(path.replace(os.sep, "/")) + os.path.splitext(path)[1]
                image = self._unpaired.pop(key, None)
        if image:
            self._directories.add(os.path.dirname(image))
        else:
            summary = f"label files with no single image of their name in {source.images}"
            self._builder.report(summary, repr(label))
        return image

    def report_unlabeled_images(self) -> None:
        """Report the images that have no label file but lie beside images that do."""
        for image in self._unpaired.values():
            if os.path.dirname(image) in self._directories:
                self._builder.report("images with no label file, omitted", repr(image), False)


def select_labels(labels: Sequence[str], subset: str | None) -> list[str]:
    """Return the label files whose directories put them in the split `subset`, or all for None."""
    return [label for label in labels if subset in (None, get_directory_split(label))]
