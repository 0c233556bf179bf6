"""Finding each split's COCO file and image directory, in the layouts that tools export."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from swin_det.data.annotations import SPLITS, SplitSource
from swin_det.data.formats.common import (
    IGNORED_PREFIXES,
    SPLITS_BY_ALIAS,
    UNSPLIT,
    Candidates,
    parse_split_name,
)
from swin_det.data.image_files import iter_relative_paths
from swin_det.data.images import IMAGE_SUFFIXES
from swin_det.errors import DatasetError

_OTHER_TASKS = ("captions", "panoptic", "person_keypoints", "stuff")
_MAX_SEARCHED_FILES = 200_000


def find_coco_sources(root: Path, files: Sequence[str]) -> Candidates:
    """Find the JSON files whose name or directory gives a split, or else any single one."""
    return {
        split: [SplitSource(path, find_image_directory(path, root)) for path in paths]
        for split, paths in _find_candidates(root).items()
    }


def find_unused_json_files(file: Path) -> list[Path]:
    """Return the JSON files near a training file that could be validation annotations."""
    candidates = _list_json_files(file.parent)
    if parse_split_name(file.parent.name)[0] == "train":
        candidates += sorted(file.parent.parent.glob(f"[!.]*/{glob.escape(file.name)}"))
    unused = [
        other
        for other in candidates
        if other != file
        and not other.stem.lower().startswith(_OTHER_TASKS)
        and "test" not in (_find_split_word(other), parse_split_name(other.parent.name)[0])
    ]
    return [] if _are_sidecar_files(unused) else unused


def _list_children(directory: Path) -> list[Path]:
    try:
        names = os.listdir(directory) if directory.is_dir() else []
    except OSError as error:
        raise DatasetError(f"cannot list {directory}: {error.strerror}.") from None
    return [directory / name for name in sorted(names) if not name.startswith(IGNORED_PREFIXES)]


def _list_json_files(directory: Path) -> list[Path]:
    return sorted(directory.glob("[!.]*.[jJ][sS][oO][nN]"))


def _find_split_word(file: Path) -> str | None:
    """Return the only split among the words of a name such as `coco_val.json`."""
    stem = file.stem.lower()
    splits = {SPLITS_BY_ALIAS.get(word) for word in re.split("[^a-z]+", stem)}.intersection(SPLITS)
    return splits.pop() if len(splits) == 1 and not stem.startswith(_OTHER_TASKS) else None


def _find_candidates(root: Path) -> dict[str, list[Path]]:
    files_by_split: defaultdict[str, list[Path]] = defaultdict(list)
    directories = [child for child in _list_children(root) if child.is_dir()]
    top_level_files = _list_json_files(root)
    for directory in directories:
        split = parse_split_name(directory.name)[0]
        if directory.name.lower() == "annotations":
            top_level_files += _list_json_files(directory)
        elif split in SPLITS:
            files = _list_json_files(directory)
            files_by_split[split] += [f for f in files if parse_split_name(f.stem)[0]] or files
    for file in top_level_files:
        files_by_split[parse_split_name(file.stem)[0] or "unknown"].append(file)
    unknown = files_by_split.pop("unknown", [])
    candidates = {split: files for split, files in files_by_split.items() if files}
    if unknown and not _are_sidecar_files(unknown):
        if not candidates and not all(map(_find_split_word, unknown)):
            return {UNSPLIT: unknown}
        for split in SPLITS:
            if files := [file for file in unknown if _find_split_word(file) == split]:
                candidates.setdefault(split, files)
    return candidates


def _are_sidecar_files(files: list[Path]) -> bool:
    return any(file.with_suffix(suffix).exists() for file in files[:3] for suffix in IMAGE_SUFFIXES)


def find_image_directory(file: Path, root: Path | None) -> Path:
    """Return the most likely directory that has images. Names are matched anywhere under it."""
    file = Path(os.path.abspath(file))
    parent = file.parent.parent if file.parent.name.lower() == "annotations" else file.parent
    for base in (parent, root or parent):
        for directory in _iter_image_directories(file, base):
            paths = islice(iter_relative_paths(directory), _MAX_SEARCHED_FILES)
            if any(os.path.splitext(path)[1].lower() in IMAGE_SUFFIXES for path in paths):
                return directory
    return parent if root is None or parent.is_relative_to(os.path.abspath(root)) else root


def _iter_image_directories(file: Path, base: Path) -> Iterator[Path]:
    split, year = parse_split_name(file.stem)
    split = split or _find_split_word(file)
    children = _list_children(base)
    directories = {child.name.lower(): child for child in children if child.is_dir()}
    shared = [directories[name] for name in ("images", "jpegimages") if name in directories]
    nested = [child for parent in shared for child in sorted(parent.glob("*/")) if child.is_dir()]
    candidates = [*directories.values(), *nested] if split in SPLITS else nested
    matching = [path for path in candidates if split and parse_split_name(path.name)[0] == split]
    yield from (path for path in matching if parse_split_name(path.name)[1] == year)
    if len(matching) == 1:
        yield matching[0]
    yield from shared
    if any(child.suffix.lower() in IMAGE_SUFFIXES for child in children):
        yield base
