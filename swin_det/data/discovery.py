"""Detecting a dataset's format, and choosing the source of each split."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from swin_det.data.annotations import SPLIT_VERSION, SplitSource
from swin_det.data.formats import FORMATS, get_format
from swin_det.data.formats.coco_layouts import find_image_directory
from swin_det.data.formats.common import (
    UNSPLIT,
    Candidates,
    contains_pattern,
    filter_by_suffix,
    list_files,
)
from swin_det.data.formats.yolo import CONFIG_SUFFIXES, get_yolo_sources
from swin_det.data.prediction_files import RESULTS_FILES
from swin_det.errors import DatasetError

_LAYOUT_ADVICE = (
    "Expected COCO JSON, a YOLO YAML file or class list, Pascal VOC XML, labelme JSON or mask "
    "images. For an unusual layout, pass --train-annotations FILE and --train-images DIR."
)


def find_sources(
    root: Path | None,
    splits: Iterable[str],
    annotations: Mapping[str, Path],
    images: Mapping[str, Path],
    format_name: str | None = None,
    split_version: int = SPLIT_VERSION,
) -> dict[str, SplitSource]:
    """Return the sources of those `splits` that exist.

    Args:
        root: The dataset directory, a COCO file or a YOLO description file.
        splits: Some of `SPLITS`. Without validation annotations, "val" is a holdout of "train".
        annotations: Annotation paths by split, which override discovered ones.
        images: Image directories by split, likewise.
        format_name: A key of `FORMATS`, or None to detect it.
        split_version: See `SplitSource`.
    """
    if root is not None and not root.exists():
        raise DatasetError(f"{root} does not exist. {_LAYOUT_ADVICE}")
    candidates: Candidates = {}
    if root is not None and root.is_dir():
        # Version 1 is from before there were other formats.
        candidates = _detect(root, format_name or ("coco" if split_version == 1 else None))
        if not candidates and not annotations:
            raise DatasetError(f"{root} {_describe_content(root, format_name)}")
    elif root is not None and root.suffix.lower() in CONFIG_SUFFIXES:
        candidates = {split: [source] for split, source in _get_yolo_sources(root).items()}
    elif root is not None:
        annotations = {"train": root, **annotations}
        root = None

    explicit = {
        split: _get_explicit_source(path, split, root, format_name)
        for split, path in annotations.items()
    }
    if "train" in explicit:  # A file passed for training is not also discovered for validation.
        keys = {(item.annotations.resolve(), item.subset) for item in explicit.values()}
        for found in candidates.values():
            found[:] = [
                item for item in found if (item.annotations.resolve(), item.subset) not in keys
            ]
    elif not (candidates.get("train") and (candidates.get("val") or "val" in explicit)):
        candidates["train"] = candidates.get("train", []) + candidates.get(UNSPLIT, [])
    candidates.update({split: [source] for split, source in explicit.items()})

    sources = {}
    for split in splits:
        uses_holdout = split != "test" and not candidates.get("val")
        origin = "train" if uses_holdout else split
        if candidates.get(origin):
            source = _select_source(candidates[origin], origin)
            sources[split] = replace(
                source,
                images=images.get(origin) or source.images,
                holdout=split if uses_holdout else None,
                split_version=split_version,
            )
    return sources


def find_evaluation_source(
    path: Path,
    *,
    split: str = "val",
    holdout: bool = False,
    format_name: str | None = None,
    split_version: int = SPLIT_VERSION,
) -> SplitSource:
    """Return a dataset's `split`, or a whole COCO file, or with `holdout` that file's holdout."""
    if not path.is_dir() and path.suffix.lower() not in CONFIG_SUFFIXES:
        images = find_image_directory(path, None)
        return SplitSource(path, images, "val" if holdout else None, split_version=split_version)
    sources = find_sources(path, [split], {}, {}, format_name, split_version)
    if split not in sources:
        raise DatasetError(f"found no {split} annotations in {path}. Choose another --split.")
    return sources[split]


def _detect(root: Path, format_name: str | None) -> Candidates:
    """Return the candidates of the one format that `root` is in."""
    files = list_files(root)
    names = [format_name] if format_name else list(FORMATS)
    found = {
        name: result for name in names if (result := get_format(name).find_sources(root, files))
    }
    if len(found) > 1 and "coco" in found:  # Any JSON file is a candidate until here.
        paths = (source.annotations for sources in found["coco"].values() for source in sources)
        paths = (path for path in paths if path.name not in RESULTS_FILES)
        if not contains_pattern(paths, rb'"(image_id|file_name)"\s*:'):
            del found["coco"]
    if len(found) > 1:
        raise DatasetError(
            f"{root} has annotations in several formats. Choose one with "
            f"{' or '.join(f'--format {name}' for name in found)}."
        )
    children = {file.partition("/")[0] for file in files if "/" in file}
    if not found and len(children) == 1 and not (child := root / children.pop()).is_symlink():
        return _detect(child, format_name)  # Extracting an archive often adds a directory level.
    return next(iter(found.values()), {})


def _get_yolo_sources(path: Path) -> dict[str, SplitSource]:
    return get_yolo_sources(path, path.parent, list_files(path.parent))


def _get_explicit_source(
    path: Path, split: str, root: Path | None, format_name: str | None
) -> SplitSource:
    if path.suffix.lower() in CONFIG_SUFFIXES and path.is_file():
        sources = _get_yolo_sources(path)
        if not sources and root is not None and root.is_dir():  # a class list among label files
            sources = get_yolo_sources(path, root, list_files(root))
        if not (source := sources.get(split)):
            raise DatasetError(f"{path} describes no {split} split.")
        return source
    if path.is_dir() and not format_name:
        detected = [source.format for found in _detect(path, None).values() for source in found]
        format_name = detected[0] if detected else None
    if not path.is_dir() or format_name in (None, "coco"):
        return SplitSource(path, find_image_directory(path, root))
    if format_name == "yolo":
        raise DatasetError(f"--{split}-annotations needs a YOLO dataset's YAML file or class list.")
    has_images = format_name != "masks" and filter_by_suffix(list_files(path))
    return SplitSource(path, path if has_images else path.absolute().parent, None, str(format_name))


def _select_source(sources: list[SplitSource], split: str) -> SplitSource:
    # COCO ships the list of all test images beside test-dev, the one that its server evaluates.
    sources = [item for item in sources if "test-dev" in item.annotations.name] or sources
    sources = [
        item for item in sources if "trainval" not in item.annotations.name.lower()
    ] or sources
    if len(sources) > 1:
        listing = _format_paths([source.annotations for source in sources])
        raise DatasetError(
            f"{len(sources)} files could be the {split} annotations:{listing}\n"
            f"Choose with --{split}-annotations FILE. "
            "--val-annotations, --train-images and --val-images set the other paths."
        )
    return sources[0]


def _describe_content(root: Path, format_name: str | None) -> str:
    files = list_files(root)
    if format_name not in (None, "coco"):
        return f"contains no annotations in the format {format_name!r}. Remove or change --format."
    if json_files := [root / file for file in sorted(filter_by_suffix(files, [".json"]))]:
        return (
            f"is in no known layout. These could be its annotations:{_format_paths(json_files)}\n"
            "Pass the directory of one dataset, or choose with --train-annotations FILE and "
            "--train-images DIR."
        )
    if filter_by_suffix(files, [".xml"]):
        return "contains XML that is not Pascal VOC, such as CVAT's own. Export it as COCO."
    if filter_by_suffix(files, [".txt"]):
        return (
            "contains text files but no class names. For YOLO labels, add a data.yaml with "
            "`names`, or a classes.txt with one name per line."
        )
    return f"contains no annotations. {_LAYOUT_ADVICE}"


def _format_paths(paths: Sequence[Path]) -> str:
    return "".join(f"\n  {path}" for path in paths[:10])
