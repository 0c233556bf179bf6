"""The reader of Pascal VOC's XML files."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain, count, takewhile
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from swin_det.data.annotations import SPLITS, Annotations, SplitSource
from swin_det.data.formats.common import (
    SPLITS_BY_ALIAS,
    AnnotationBuilder,
    Candidates,
    ImagePairing,
    build_candidates,
    contains_pattern,
    filter_by_suffix,
    get_directory_split,
    get_pairing_key,
    read_bytes,
    read_text,
    select_labels,
)
from swin_det.data.image_files import match_names
from swin_det.data.images import IMAGE_SUFFIXES
from swin_det.data.json_files import parse_flag
from swin_det.data.validation import check_size_limits
from swin_det.errors import DatasetError

MAX_XML_BYTES = 16 * 2**20
MAX_LIST_BYTES = 1024 * 2**20

_IMAGE_SET_PATTERN = re.compile(
    r"(?P<prefix>(.*/)?)ImageSets/(Main/)?(?P<name>[^/]+)\.txt", re.IGNORECASE
)
_ENCODING_PATTERN = re.compile(rb"""<\?xml[^>]{0,100}encoding\s*=\s*["']([\w.-]{1,40})["']""")


def find_voc_sources(root: Path, files: Sequence[str]) -> Candidates:
    """Find the splits that `ImageSets` lists, or else those that directory names give."""
    labels = _filter_label_files(files)
    if not contains_pattern((root / label for label in labels), rb"<annotation[\s>]"):
        return {}
    return build_candidates(
        root, "voc", _find_image_sets(root, files) or map(get_directory_split, labels)
    )


def read_voc(source: SplitSource) -> Annotations:
    """Read one split. A `difficult` object is ignored in training and evaluation, like a crowd."""
    builder = AnnotationBuilder(source)
    files = builder.list_files(source.annotations)
    labels = _filter_label_files(files)
    pairing = ImagePairing(builder, labels, filter_by_suffix(builder.list_files(source.images)))
    image_sets = _find_image_sets(source.annotations, files) if source.subset else {}
    if image_sets:
        if source.subset == "train":
            _report_unlisted_labels(image_sets, labels, builder)
        labels = list(_iter_listed_labels(image_sets.get(source.subset or "", []), labels, builder))
    else:
        labels = select_labels(labels, source.subset)
    for label in dict.fromkeys(labels):
        with builder.reading(path := source.annotations / label):
            root = _parse_xml(path)
            if root.tag != "annotation":
                builder.report("XML files that are not Pascal VOC, omitted", repr(label), False)
            elif image := pairing.find_image(label, root.findtext("filename", "").strip()):
                builder.add_image(image, _parse_size(root, path))
                for number, element in enumerate(root.iterfind("object"), 1):
                    _add_object(element, f"object {number} in {label!r}", builder)
    if not image_sets:
        pairing.report_unlabeled_images()
    return builder.build()


def _filter_label_files(files: Sequence[str]) -> list[str]:
    return [file for file in filter_by_suffix(files, [".xml"]) if not file.endswith(".aux.xml")]


def _find_image_sets(root: Path, files: Sequence[str]) -> dict[str, list[re.Match[str]]]:
    """Return each split's non-empty list files. `trainval` is for a directory with no `train`."""
    image_sets: dict[str, list[re.Match[str]]] = {}
    for file in filter_by_suffix(files, [".txt"]):
        match = _IMAGE_SET_PATTERN.fullmatch(file)
        if not match or (split := SPLITS_BY_ALIAS.get(match["name"].lower())) not in SPLITS:
            continue
        if read_text(root / file, MAX_LIST_BYTES).strip():
            image_sets.setdefault(split, []).append(match)
    if "train" not in image_sets:
        return {}
    train = [match for match in image_sets["train"] if match["name"].lower() != "trainval"]
    prefixes = {match["prefix"] for match in train}
    image_sets["train"] = [
        match for match in image_sets["train"] if match in train or match["prefix"] not in prefixes
    ]
    return image_sets


def _report_unlisted_labels(
    image_sets: dict[str, list[re.Match[str]]], labels: list[str], builder: AnnotationBuilder
) -> None:
    # Each split reports the problems of its own lists, so those of this builder are discarded.
    list_builder = AnnotationBuilder(builder.source)
    listed = set(_iter_listed_labels(list(chain(*image_sets.values())), labels, list_builder))
    builder.dependencies += list_builder.dependencies
    for label in labels:
        if label not in listed:
            builder.report("XML files in no split's ImageSets list, omitted", repr(label), False)


def _iter_listed_labels(
    image_sets: list[re.Match[str]], labels: list[str], builder: AnnotationBuilder
) -> Iterator[str]:
    label_keys = list(map(get_pairing_key, labels))
    for match in image_sets:
        builder.dependencies.append(path := str(builder.source.annotations / match.string))
        keys = {}
        for line in filter(None, map(str.strip, read_text(path, MAX_LIST_BYTES).splitlines())):
            # A line is an image's stem, but some tools write its file name or path.
            has_suffix = os.path.splitext(line)[1].lower() in {".xml", *IMAGE_SUFFIXES}
            name = match["prefix"] + line.replace("\\", "/") + ("" if has_suffix else ".xml")
            keys[line] = get_pairing_key(name)
        indices = match_names(keys.values(), label_keys)
        for line, key in keys.items():
            if indices[key] >= 0:
                yield labels[indices[key]]
            else:
                builder.report(f"images in {match.string} with no single XML file", repr(line))


def _parse_xml(path: Path) -> Element:
    from defusedxml import DefusedXmlException, ElementTree

    content = read_bytes(path, MAX_XML_BYTES).lstrip()
    try:
        if match := _ENCODING_PATTERN.match(content):  # Expat has no multi-byte legacy encodings.
            encoding = match[1].decode().lower()
            # Windows declares GB2312 for text in its supersets.
            text = content.decode("gb18030" if encoding in ("gb2312", "gbk") else encoding)
            return ElementTree.fromstring(text)
        return ElementTree.fromstring(content)
    except DefusedXmlException:
        raise DatasetError(f"{path} declares XML entities, which are not allowed.") from None
    except (ParseError, ValueError, LookupError) as error:
        raise DatasetError(f"{path} is not valid XML ({error}). Fix it, in UTF-8.") from None


def _parse_number(element: Element, tag: str) -> float:
    """Return a child's value, or NaN if it is missing or not a finite number."""
    try:
        value = float(element.findtext(tag, ""))
    except ValueError:
        return math.nan
    return value if math.isfinite(value) else math.nan


def _parse_size(root: Element, path: Path) -> tuple[int, int]:
    """Return the recorded size, or zeros, for which the image's own size is used."""
    width, height = (_parse_number(root, f"size/{side}") for side in ("width", "height"))
    if not (width > 0 and height > 0):
        return 0, 0
    check_size_limits(width, height, f"the image of {path}")
    return round(width), round(height)


def _add_object(element: Element, subject: str, builder: AnnotationBuilder) -> None:
    name = element.findtext("name", "").strip()
    box = [_parse_number(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax")]
    if not name or any(map(math.isnan, box)):
        builder.report("objects without a <name> and a <bndbox> of four numbers", subject)
        return
    polygon = None
    if (outline := element.find("polygon")) is not None:  # Roboflow's <x1>, <y1>, <x2>, ...
        texts = {child.tag: child.text for child in outline}
        numbers = takewhile(lambda number: f"x{number}" in texts, count(1))
        polygon = [[texts.get(f"{axis}{number}") for number in numbers for axis in "xy"]]
    x1, y1, x2, y2 = box
    is_difficult = parse_flag(element.findtext("difficult", "").strip().replace("Unspecified", ""))
    builder.add_instance(name, [x1, y1, x2 - x1, y2 - y1], polygon, is_difficult)
