"""Annotation formats. To add one, write its two functions and list them in `FORMATS`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from swin_det.data.annotations import Annotations, SplitSource
from swin_det.data.formats.coco import read_coco
from swin_det.data.formats.coco_layouts import find_coco_sources
from swin_det.data.formats.common import Candidates
from swin_det.data.formats.instance_masks import find_mask_sources, read_instance_masks
from swin_det.data.formats.labelme import find_labelme_sources, read_labelme
from swin_det.data.formats.voc import find_voc_sources, read_voc
from swin_det.data.formats.yolo import find_yolo_sources, read_yolo
from swin_det.data.json_files import pause_gc
from swin_det.errors import DatasetError, format_suggestion


@dataclass(frozen=True)
class Format:
    """An annotation format.

    Attributes:
        find_sources: Takes a directory and the relative paths of its files, and returns the
            candidate sources of each split; nothing if the directory is not in this format.
        read: Reads one source.
    """

    find_sources: Callable[[Path, Sequence[str]], Candidates]
    read: Callable[[SplitSource], Annotations]


FORMATS = {
    "coco": Format(find_coco_sources, read_coco),
    "yolo": Format(find_yolo_sources, read_yolo),
    "voc": Format(find_voc_sources, read_voc),
    "labelme": Format(find_labelme_sources, read_labelme),
    "masks": Format(find_mask_sources, read_instance_masks),
}

_MAX_CACHED_SOURCES = 4
_cache: dict[SplitSource, tuple[Annotations, int]] = {}


def get_format(name: str) -> Format:
    """Return the format with that name."""
    if name not in FORMATS:
        raise DatasetError(
            f"there is no annotation format {name!r}. {format_suggestion(name, FORMATS)}"
        )
    return FORMATS[name]


def read_annotations(source: SplitSource | str | os.PathLike[str]) -> Annotations:
    """Read a source, or the path of a COCO file. The result is cached until its files change."""
    if not isinstance(source, SplitSource):
        source = SplitSource(Path(source), Path())
    images = source.annotations.parent if source.format == "coco" else source.images
    key = SplitSource(source.annotations, images, None, source.format, source.subset)
    if not os.path.exists(source.annotations):
        raise DatasetError(f"the annotations {source.annotations} do not exist.")
    entry = _cache.pop(key, None)
    if entry is None or entry[1] != _hash_file_states(entry[0]):
        with pause_gc():
            annotations = get_format(source.format).read(key)
        entry = annotations, _hash_file_states(annotations)
    _cache[key] = entry
    if len(_cache) > _MAX_CACHED_SOURCES:
        del _cache[next(iter(_cache))]
    return entry[0]


def _hash_file_states(annotations: Annotations) -> int:
    return hash(tuple(map(_get_file_state, [str(annotations.path), *annotations.dependencies])))


def _get_file_state(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns
