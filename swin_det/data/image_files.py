"""Matching the image names in annotations to files, verifying them and finding duplicates."""

import hashlib
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from swin_det.data.annotations import ImageRecords
from swin_det.data.images import (
    ImageInfo,
    ImageSizeError,
    Size,
    is_orientation_applied,
    verify_image,
)
from swin_det.data.validation import Problem, report_problem
from swin_det.errors import DatasetError
from swin_det.utils.files import walk_directory

UNMATCHED = -1
AMBIGUOUS = -2
# Up to this total, every image is decoded before training. Above it, only suspect files are.
MAX_DECODED_PIXELS = 3 * 10**8
# Resizing would round the short side of a narrower image to zero or a few pixels.
MAX_ASPECT_RATIO = 256

_DEFAULT_PIXEL_COUNT = 10**6
_EXIF_SAMPLE_COUNT = 500
_BATCH_SIZE = 64
_MAX_THREADS = 8
_MAX_PATH_PARTS = 8
_SAMPLE_BYTES = 4096
_UNUSABLE = ImageInfo((0, 0))

PathParts = tuple[str, ...]


@dataclass(frozen=True)
class ImageFiles:
    """The result of `verify_images`.

    Attributes:
        paths: The path of each requested image, or "" if it was not found.
        sizes: `(N, 2)` actual width and height, or 0 for an unusable image.
        pixel_types: `(N,)` records of `sample_type` and `band_count`.
        problems: Why images are unusable.
        exif_ignored: Whether the annotation tool ignored EXIF orientation.
    """

    paths: list[str]
    sizes: np.ndarray
    pixel_types: np.ndarray
    problems: list[Problem]
    exif_ignored: bool


def verify_images(
    images: ImageRecords, rows: np.ndarray, directory: Path, decode_all: bool
) -> ImageFiles:
    """Locate those rows of `images` under `directory`, and check that they can be read."""
    all_paths, problems = locate_images(list(images.names), rows, directory)
    paths, sizes = [all_paths[row] for row in rows.tolist()], images.sizes[rows]
    pixel_count = np.where(sizes.all(axis=1), sizes.prod(axis=1), _DEFAULT_PIXEL_COUNT).sum()
    decode = decode_all or pixel_count <= MAX_DECODED_PIXELS
    jobs = list(zip(paths, map(tuple, sizes.tolist()), strict=True))

    def verify_batch(start: int) -> list[ImageInfo | DatasetError]:
        return [_try_verify(path, size, decode) for path, size in jobs[start : start + _BATCH_SIZE]]

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        results = list(chain(*pool.map(verify_batch, range(0, len(jobs), _BATCH_SIZE))))
    reasons = defaultdict(list)
    for error in results:
        if isinstance(error, DatasetError):
            is_size_error = isinstance(error, ImageSizeError)
            summary = "do not have their recorded size" if is_size_error else "cannot be used"
            reasons[summary].append(str(error).rstrip("."))
    for summary, subjects in reasons.items():
        problems += report_problem(f"images that {summary}", subjects, blocking=True)
    infos = [_UNUSABLE if isinstance(result, DatasetError) else result for result in results]
    return ImageFiles(
        paths,
        np.array([info.size for info in infos], int).reshape(-1, 2),
        np.array([info[1:] for info in infos], [("sample_type", "U5"), ("band_count", np.int16)]),
        problems,
        _is_exif_ignored(all_paths, images.sizes),
    )


def _try_verify(path: str, size: Size, decode: bool) -> ImageInfo | DatasetError:
    if not path:
        return _UNUSABLE
    try:
        info = verify_image(path, size if all(size) else None, decode)
    except OSError as error:
        return DatasetError(f"{path}: {error.strerror}")
    except DatasetError as error:
        return error.with_traceback(None)
    size = info.size
    if max(size) > MAX_ASPECT_RATIO * min(size):
        return DatasetError(
            f"{path} is {size[0]}×{size[1]}, above the aspect ratio limit of {MAX_ASPECT_RATIO}:1. "
            "Cut it into tiles"
        )
    return info


def _is_exif_ignored(paths: list[str], sizes: np.ndarray) -> bool:
    """Take a vote among the images with a 90° orientation, whose recorded size shows it."""
    votes: Counter[bool | None] = Counter()
    for row in range(0, len(paths), 1 + len(paths) // _EXIF_SAMPLE_COUNT):
        with suppress(DatasetError):
            votes[is_orientation_applied(paths[row], tuple(sizes[row].tolist()))] += 1
    return votes[False] > votes[True]


def locate_images(
    names: list[str], rows: np.ndarray, directory: Path
) -> tuple[list[str], list[Problem]]:
    """Return the path of every name ("" if there is none), and the problems among `rows`."""
    root = str(directory)
    paths = [path if os.path.isfile(path := os.path.join(root, name)) else "" for name in names]
    if all(paths):
        return paths, []
    files = list(iter_relative_paths(directory))
    matches = match_names(names, files)
    for row, name in enumerate(names):
        if not paths[row] and matches[name] >= 0:
            paths[row] = os.path.join(root, files[matches[name]])
    unresolved = [names[row] for row in rows.tolist() if not paths[row]]
    missing = [repr(name) for name in unresolved if matches[name] != AMBIGUOUS]
    ambiguous = [repr(name) for name in unresolved if matches[name] == AMBIGUOUS]
    hint = (
        "" if any(paths) else "; set their directory with --images, --train-images or --val-images"
    )
    return paths, [
        *report_problem(f"images missing from {directory}{hint}", missing, blocking=True),
        *report_problem(f"image names that are ambiguous in {directory}{hint}", ambiguous, True),
    ]


def iter_relative_paths(root: Path) -> Iterator[str]:
    """Yield the path of every visible file under `root`, relative to it."""
    for directory, subdirectories, file_names in walk_directory(root):
        subdirectories[:] = [name for name in subdirectories if name != "__MACOSX"]
        prefix = "".join(f"{part}/" for part in directory.relative_to(root).parts)
        yield from (prefix + name for name in file_names)


def split_path(name: str) -> PathParts:
    """Return a path's last components, normalized for separators, case, Unicode and %-escapes."""
    text = unicodedata.normalize("NFC", unquote(name.strip())).casefold().replace("\\", "/")
    return tuple(part for part in text.split("/") if part not in ("", "."))[-_MAX_PATH_PARTS:]


def match_names(
    names: Iterable[str], targets: Sequence[str], allow_renamed_directories: bool = False
) -> dict[str, int]:
    """Match each name to the target that shares the longest path suffix with it.

    Args:
        names: Paths that may have been written on another machine.
        targets: The paths to choose from.
        allow_renamed_directories: Also match `a/1.jpg` to `b/1.jpg`. By default, one path must be
            a suffix of the other.

    Returns:
        The index in `targets` of each name, `UNMATCHED` or `AMBIGUOUS`. Different names never
        share a target.
    """
    target_parts = [split_path(target) for target in targets]
    suffix_index: dict[str | PathParts, int] = {}
    for index, (target, parts) in enumerate(zip(targets, target_parts, strict=True)):
        # The key with "/" prefers the target `1.jpg` to `thumbnails/1.jpg`.
        keys: list[str | PathParts] = [target, ("/", *parts)]
        for key in keys + [parts[start:] for start in range(len(parts))]:
            suffix_index[key] = AMBIGUOUS if key in suffix_index else index
    name_parts = {name: split_path(name) for name in names}
    matches, lengths = {}, {}
    for name, parts in name_parts.items():
        matches[name], lengths[name] = _match_suffix(
            name, parts, suffix_index, allow_renamed_directories
        )
    _resolve_conflicts(matches, lengths, name_parts)
    _reject_substitutes(matches, lengths, name_parts, target_parts)
    return matches


def _match_suffix(
    name: str, parts: PathParts, suffix_index: dict[str | PathParts, int], allow_partial: bool
) -> tuple[int, int]:
    """Return the target's index, and the number of matching path components."""
    if name in suffix_index:
        return suffix_index[name], _MAX_PATH_PARTS + 1
    for start in range(len(parts)):
        if ("/", *parts[start:]) in suffix_index:
            return suffix_index[("/", *parts[start:])], len(parts) - start
        if parts[start:] in suffix_index and (allow_partial or start == 0):
            return suffix_index[parts[start:]], len(parts) - start
    return UNMATCHED, 0


def _resolve_conflicts(
    matches: dict[str, int], lengths: dict[str, int], name_parts: dict[str, PathParts]
) -> None:
    """Give a target that several names match to the longest match. A tie is ambiguous."""
    names_by_target = defaultdict(list)
    for name, index in matches.items():
        if index >= 0:
            names_by_target[index].append(name)
    for candidates in names_by_target.values():
        max_length = max(lengths[name] for name in candidates)
        is_tied = len({name_parts[name] for name in candidates if lengths[name] == max_length}) > 1
        for name in candidates:
            if lengths[name] < max_length:
                matches[name] = UNMATCHED
            elif is_tied:
                matches[name] = AMBIGUOUS


def _reject_substitutes(
    matches: dict[str, int],
    lengths: dict[str, int],
    name_parts: dict[str, PathParts],
    target_parts: list[PathParts],
) -> None:
    """Unmatch a name whose siblings show that its target is another file with the same name.

    That is the case if a sibling matches more of their directory (`day1/2.png` exists, so
    `day1/1.png` is not `1.png`), or if the target's directory mirrors a sibling that is matched
    elsewhere (`2.png` and `masks/2.png` exist, so `1.png` is not `masks/1.png`).
    """
    matched = {name: target_parts[index] for name, index in matches.items() if index >= 0}
    directories_by_file_name = defaultdict(list)
    for parts in target_parts:
        directories_by_file_name[parts[-1:]].append(parts[:-1])
    max_lengths: Counter[PathParts] = Counter()
    mirror_directories = set()
    for name, target in matched.items():
        parts = name_parts[name]
        max_lengths[parts[:-1]] = max(max_lengths[parts[:-1]], min(lengths[name], len(parts)))
        if len(parts) == 1:
            mirror_directories.update(set(directories_by_file_name[parts]) - {target[:-1]})
    for name, target in matched.items():
        parts = name_parts[name]
        is_in_mirror = len(parts) == 1 < len(target) and target[:-1] in mirror_directories
        if lengths[name] < max_lengths[parts[:-1]] or is_in_mirror:
            matches[name] = UNMATCHED


def find_identical_files(paths: Iterable[str], other_paths: Iterable[str]) -> dict[str, str]:
    """Map each of `paths` that has the same bytes as one of `other_paths` to that file.

    Cheap fingerprints come first, so files that differ are rarely read in full.
    """
    paths, other_paths = list(paths), list(other_paths)
    for get_fingerprint in (os.path.getsize, _hash_middle_block, _hash_content):
        others = [(get_fingerprint(path), path) for path in other_paths]
        fingerprints = {path: get_fingerprint(path) for path in paths}
        common = {fingerprint for fingerprint, _ in others} & set(fingerprints.values())
        paths = [path for path in paths if fingerprints[path] in common]
        other_paths = [path for fingerprint, path in others if fingerprint in common]
    paths_by_hash = dict(others)
    return {path: paths_by_hash[fingerprints[path]] for path in paths}


def _hash_middle_block(path: str) -> int:
    """Distinguish uncompressed images, which all have the same file size."""
    with open(path, "rb", buffering=0) as file:
        file.seek(file.seek(0, os.SEEK_END) // 2)
        return hash(file.read(_SAMPLE_BYTES))


def _hash_content(path: str) -> int:
    with open(path, "rb", buffering=0) as file:
        return int.from_bytes(hashlib.sha256(file.read()).digest(), "big")
