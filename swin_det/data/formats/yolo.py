"""The reader of YOLO boxes and polygons, in Ultralytics' and Darknet's layouts."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from swin_det.data.annotations import SPLITS, Annotations, SplitSource
from swin_det.data.formats.common import (
    SPLITS_BY_ALIAS,
    AnnotationBuilder,
    Candidates,
    contains_pattern,
    filter_by_suffix,
    get_directory_split,
    read_text,
)
from swin_det.data.formats.yolo_lines import ColumnCheck, parse_line
from swin_det.data.images import Size, read_image_size
from swin_det.errors import DatasetError

CONFIG_SUFFIXES = (".yaml", ".yml", ".data", ".names", ".labels", ".txt")
MAX_CONFIG_BYTES = 2**20
MAX_LABEL_BYTES = 64 * 2**20
MAX_LIST_BYTES = 1024 * 2**20

_NAMES_PATTERN = re.compile(r"classes\.txt|.+\.names|_darknet\.labels", re.IGNORECASE)
_IMAGE_DIRECTORY_NAMES = ("images", "jpegimages")
_LOCAL_NAMES_FILE = "classes.txt"  # labelImg writes one into each label directory.


@dataclass(frozen=True)
class _Config:
    """A dataset's description.

    Attributes:
        names: Class names by index.
        entries: Each split's image directories and list files. If empty, directory names decide.
        root: The YAML's `path`.
        has_keypoints: Whether label lines continue with keypoints after the box.
    """

    names: dict[int, str]
    entries: dict[str, list[str]]
    root: str = ""
    has_keypoints: bool = False


def find_yolo_sources(root: Path, files: Sequence[str]) -> Candidates:
    """Find the splits that a YAML file, a Darknet `.data` file or a class list describes."""
    top_level = [file for file in files if "/" not in file]
    paths = [
        root / file
        for file in filter_by_suffix(top_level, (".yaml", ".yml", ".data"))
        if contains_pattern([root / file], rb"""\b(names|nc)["']?\s*[:=]""")
    ]
    paths = [path for path in paths if path.suffix != ".data"] or paths
    if not paths and len(filter_by_suffix(files, [".txt"])) > 1:
        candidates = [file for file in files if _NAMES_PATTERN.fullmatch(os.path.basename(file))]
        paths = [root / file for file in sorted(candidates, key=lambda file: file.count("/"))]
        is_identical = all(_read_names(path) == _read_names(paths[0]) for path in paths[1:])
        if is_identical or _has_local_class_lists(files):
            paths = paths[:1]  # Annotation tools copy the class list into each directory.
    sources: Candidates = {}
    for path in paths:
        for split, source in get_yolo_sources(path, root, files).items():
            sources.setdefault(split, []).append(source)
    return sources


def _has_local_class_lists(files: Sequence[str]) -> bool:
    """Return whether the label files are in subdirectories that each have a class list."""
    directories = set(map(os.path.dirname, filter_by_suffix(files, [".txt"]))) - {""}
    expected = {f"{directory}/{_LOCAL_NAMES_FILE}" for directory in directories}
    return bool(expected) and expected.issubset(files)


def get_yolo_sources(path: Path, root: Path, files: Sequence[str]) -> dict[str, SplitSource]:
    """Return the splits of one description file, which lies under `root` among `files`."""
    config = _read_config(path, root)
    if config.root and os.path.isdir(root / config.root):
        train_entries = config.entries.get("train", [])
        if all(os.path.exists(root / config.root / entry) for entry in train_entries):
            root = root / config.root
    # Labels without images, as `predict` writes them, are a dataset too: `--images` completes it.
    labels = [file for file in filter_by_suffix(files, [".txt"]) if file.startswith("labels/")]
    splits = set(config.entries or map(get_directory_split, filter_by_suffix(files) or labels))
    train, val = (
        {_resolve_path(entry, root) or entry for entry in config.entries.get(split, ())}
        for split in ("train", "val")
    )
    # YOLO requires a value, so datasets with one split repeat it or name an empty one.
    if config.entries and (val == train or all(_is_empty(root / path) for path in val)):
        splits.discard("val")
    if not all(_resolve_path(entry, root) for entry in config.entries.get("test", ())):
        splits.discard("test")  # Exports list a test split whether or not there is one.
    return {split: SplitSource(path, root, None, "yolo", split) for split in splits}


def _is_empty(path: Path) -> bool:
    """Return whether a directory has no visible entries, or a list file has no lines."""
    if os.path.isdir(path):
        return all(name.startswith(".") for name in os.listdir(path))
    return os.path.isfile(path) and not read_text(path, MAX_LIST_BYTES).strip()


def read_yolo(source: SplitSource) -> Annotations:
    """Read one split. An image with a missing or empty label file has no objects."""
    return _Reader(source).read()


class _Reader:
    """The state of reading one split."""

    def __init__(self, source: SplitSource) -> None:
        self._source, self._builder = source, AnnotationBuilder(source)
        self._config = _read_config(source.annotations, source.images)
        self._names = dict(self._config.names)
        self._column_check = ColumnCheck()
        # By image directory: its label files by stem, and the index in `_names` of each class.
        self._directories: dict[str, tuple[dict[str, str], dict[int, int]]] = {}

    def read(self) -> Annotations:
        builder, used_labels = self._builder, set()
        for name in dict.fromkeys(_iter_images(builder, self._config)):
            path = os.path.join(self._source.images, name)
            directory, file_name = os.path.split(path)
            if directory not in self._directories:
                self._directories[directory] = self._open_directory(os.path.normpath(directory))
            label_files, indices = self._directories[directory]
            stem = os.path.splitext(file_name)[0].casefold()
            if not label_files and stem in self._unpaired_labels:
                builder.report(
                    "images whose label file is in another directory; move the labels of "
                    "images/X to labels/X",
                    f"{name!r} ({self._unpaired_labels[stem]!r})",
                )
                continue
            used_labels.add(label_path := label_files.get(stem))
            with builder.reading(label_path or directory):
                builder.dependencies.append(path)
                size = read_image_size(path)
                builder.add_image(name, size)
                if label_path:
                    self._read_label_file(label_path, size, indices)
        # A list file selects among a directory's images, so other label files are expected.
        if not filter_by_suffix(self._config.entries.get(self._source.subset or "", ()), [".txt"]):
            paths = {path for files, _ in self._directories.values() for path in files.values()}
            for path in sorted(paths - used_labels):
                if not _NAMES_PATTERN.fullmatch(os.path.basename(path)):
                    builder.report("text files with no image of their name, omitted", path, False)
        self._column_check.report(builder)
        return builder.build(self._names)

    @cached_property
    def _unpaired_labels(self) -> dict[str, str]:
        """The text files that are in no image directory's label directory, by stem."""
        root = self._source.images
        files = self._builder.list_files(root)
        paired = {
            os.path.normpath(path)
            for directory in set(map(os.path.dirname, filter_by_suffix(files)))
            for path in _find_label_files(str(root / directory), self._builder).values()
        }
        return {
            os.path.basename(file)[:-4].casefold(): file
            for file in filter_by_suffix(files, [".txt"])
            if os.path.normpath(root / file) not in paired
        }

    def _open_directory(self, directory: str) -> tuple[dict[str, str], dict[int, int]]:
        """Return an image directory's label files, and the class indices that apply to them."""
        label_files = _find_label_files(
            directory, self._builder, self._get_detached_labels(directory)
        )
        if not label_files:
            summary = "image directories with no label files, whose images have no objects"
            self._builder.report(summary, directory, blocking=False)
        indices = {index: index for index in self._config.names}
        if not (path := label_files.get(Path(_LOCAL_NAMES_FILE).stem)):
            return label_files, indices
        self._builder.dependencies.append(path)
        local_names = _read_names(Path(path))
        if local_names.items() <= self._config.names.items():
            return label_files, indices
        if not _NAMES_PATTERN.fullmatch(self._source.annotations.name):
            summary = "class lists that differ from this file's names, and are not used"
            self._builder.report(summary, path, blocking=False)
            return label_files, indices
        indices_by_name = {name: index for index, name in self._names.items()}
        for name in local_names.values():
            if name not in indices_by_name:
                indices_by_name[name] = max(self._names, default=-1) + 1
                self._names[indices_by_name[name]] = name
        return label_files, {index: indices_by_name[name] for index, name in local_names.items()}

    def _get_detached_labels(self, directory: str) -> str | None:
        """Return an image directory's label directory, if `--images` is outside the dataset."""
        root, images = self._source.annotations.resolve().parent, self._source.images
        if self._config.entries or root.is_relative_to(images.resolve()):
            return None
        labels = root / "labels"
        return str(labels / os.path.relpath(directory, images)) if labels.is_dir() else None

    def _read_label_file(self, path: str, size: Size, indices: dict[int, int]) -> None:
        builder, (width, height) = self._builder, size
        for line_number, line in enumerate(read_text(path, MAX_LABEL_BYTES).splitlines(), 1):
            if not (fields := line.partition("#")[0].split()):
                continue
            try:
                index, values = parse_line(
                    fields[:5] if self._config.has_keypoints else fields, indices
                )
            except ValueError as error:
                subject = f"{path}:{line_number} ({len(fields)} values)"
                builder.report(f"label lines that {error}", subject)
                continue
            self._column_check.add_line(values)
            if len(values) == 4:
                x, y, w, h = values
                box = [(x - w / 2) * width, (y - h / 2) * height, w * width, h * height]
                builder.add_instance(indices[index], box)
            else:
                polygon = [value * size[axis % 2] for axis, value in enumerate(values)]
                builder.add_instance(indices[index], segmentation=[polygon])


def _find_label_files(
    directory: str, builder: AnnotationBuilder, label_directory: str | None = None
) -> dict[str, str]:
    """Return the label files of an image directory by stem: under `labels`, or else beside it."""
    parts, candidates = Path(directory).parts, [directory]
    positions = [i for i, part in enumerate(parts) if part.lower() in _IMAGE_DIRECTORY_NAMES]
    if positions:
        head, tail = parts[: positions[-1]], parts[positions[-1] + 1 :]
        candidates[:0] = [os.path.join(*head, name, *tail) for name in ("labels", "Labels")]
    candidates.append(os.path.join(directory, "labels"))
    candidates = [label_directory] if label_directory else candidates
    builder.dependencies += candidates
    for candidate in filter(os.path.isdir, candidates):
        names = [
            name for name in filter_by_suffix(os.listdir(candidate), [".txt"]) if name[0] != "."
        ]
        if names:
            return {name[:-4].casefold(): os.path.join(candidate, name) for name in names}
    return {}


def _iter_images(builder: AnnotationBuilder, config: _Config) -> Iterator[str]:
    """Yield the split's images, relative to the source's image directory."""
    source, root = builder.source, builder.source.images
    if not config.entries:
        images = filter_by_suffix(builder.list_files(root))
        yield from (name for name in images if source.subset in (None, get_directory_split(name)))
        return
    if source.subset not in config.entries:
        raise DatasetError(f"{source.annotations} has no split {source.subset!r}.")
    for entry in config.entries[source.subset]:
        if not (path := _resolve_path(entry, root)):
            raise DatasetError(
                f"{source.annotations} lists {entry!r} as its {source.subset} split, which is not "
                f"in {root}. Correct or remove that entry."
            )
        if os.path.isdir(root / path):
            yield from (
                f"{path}/{name}" for name in filter_by_suffix(builder.list_files(root / path))
            )
            continue
        builder.dependencies.append(str(root / path))
        lines = (line.strip() for line in read_text(root / path, MAX_LIST_BYTES).splitlines())
        for line in filter(None, lines):
            if name := _resolve_path(line, root, os.path.dirname(path)):
                yield name
            else:
                builder.report(f"images in {path} that are missing from {root}", repr(line))


def _resolve_path(path: str, root: Path, subdirectory: str = "") -> str | None:
    """Return an existing path relative to `root`, for one written relative to another directory.

    Roboflow writes `../train/images` and CVAT `data/train.txt` for paths directly under `root`, and
    a dataset that was moved has stale absolute paths. Symbolic links are not resolved.
    """
    path = path.replace("\\", "/")
    parts = [part for part in path.split("/") if part not in ("", ".")]
    candidates = [os.path.join(subdirectory, path), path]
    if parts[:1] == [".."]:
        candidates.insert(0, "/".join(parts[1:]))
    if os.path.isabs(path) or parts[:1] in ([".."], ["data"], [root.name]) or path[1:2] == ":":
        candidates += ["/".join(parts[start:]) for start in range(1, len(parts))]
    for candidate in candidates:
        # "/" and ".." would make the dataset all that lies around it.
        if os.path.exists(os.path.join(root, candidate)) and (
            candidate.strip("./") or candidate in (".", "./")
        ):
            return os.path.relpath(os.path.join(root, candidate), root).replace(os.sep, "/")
    return None


def _read_config(path: Path, root: Path) -> _Config:
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        content = _read_yaml(path)
    elif suffix == ".data":
        lines = read_text(path, MAX_CONFIG_BYTES).splitlines()
        content = {key: value.strip() for key, _, value in (line.partition("=") for line in lines)}
    else:
        list_files = filter_by_suffix(sorted(os.listdir(root), reverse=True), [".txt"])
        return _Config(_read_names(path), _get_entries({n[:-4]: n for n in list_files}, path))
    content = {str(key).strip().lower(): value for key, value in content.items()}
    entries, names = _get_entries(content, path), _parse_names(content, path)
    if "roboflow" in content:  # It lists all three splits whether or not they exist.
        entries = {split: item for split, item in entries.items() if _resolve_path(item[0], root)}
    dataset_root = content["path"] if isinstance(content.get("path"), str) else ""
    return _Config(names, entries, dataset_root.replace("\\", "/"), "kpt_shape" in content)


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        # BaseLoader builds no objects, and keeps class names such as `no` and `01` as text.
        content = yaml.load(read_text(path, MAX_CONFIG_BYTES), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise DatasetError(f"{path} is not valid YAML: {error}") from None
    except RecursionError:
        raise DatasetError(f"{path} nests deeper than the YAML parser allows.") from None
    if not isinstance(content, dict):
        raise DatasetError(f"{path} must be a YAML mapping with `names` and `train`.")
    return content


def _get_entries(content: dict[str, Any], path: Path) -> dict[str, list[str]]:
    entries = {}
    for key, value in sorted(content.items(), key=lambda item: item[0].lower() != "trainval"):
        split = SPLITS_BY_ALIAS.get(key.lower())
        if split in SPLITS and value not in ("", "null", "None", "~", []):
            entries[split] = value if isinstance(value, list) else [value]
            if not all(isinstance(entry, str) for entry in entries[split]):
                raise DatasetError(f"{path}: `{key}` must be a path or a list of paths.")
    return entries


def _parse_names(content: dict[str, Any], path: Path) -> dict[int, str]:
    names, count = content.get("names"), content.get("nc", content.get("classes"))
    count = int(count) if isinstance(count, str) and re.fullmatch(r"\d{1,6}", count) else None
    if isinstance(names, str) and (names_path := _resolve_path(names, path.parent)):
        names = _read_names(path.parent / names_path)
    elif names is None and count:
        names = [f"class_{index}" for index in range(count)]
    names = dict(enumerate(names)) if isinstance(names, list) else names
    if not isinstance(names, dict) or not all(
        re.fullmatch(r"\d{1,9}", str(index)) and isinstance(name, str) and name
        for index, name in names.items()
    ):
        raise DatasetError(
            f"{path}: `names` must be a list of class names, or a mapping such as `0: fig`."
        )
    if count not in (None, len(names), max(map(int, names), default=-1) + 1):
        raise DatasetError(f"{path} declares {count} classes but names {len(names)}. Correct one.")
    return {int(index): name for index, name in names.items()}


def _read_names(path: Path) -> dict[int, str]:
    """Read a class list. A blank line keeps its index, as in Darknet."""
    lines = read_text(path, MAX_CONFIG_BYTES).splitlines()
    return {index: line.strip() for index, line in enumerate(lines) if line.strip()}
