"""Drawing boxes, masks and labels on an image, and on a contact sheet of a dataset."""

import colorsys
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from swin_det.data import Dataset, Split, read_image
from swin_det.errors import ConfigError
from swin_det.structures.instances import Instances
from swin_det.structures.masks import RLE, RLEMasks
from swin_det.utils.files import write_atomically
from swin_det.visualization.labels import render_label

Color = tuple[int, int, int]
Caption = tuple[str, str]  # the class name, and the score or another suffix

# Test configs keep low-scoring detections, which raise AP but clutter a drawing.
DEFAULT_DRAW_THRESHOLD = 0.3

_ERROR_COLOR, _CORRECT_COLOR = (255, 70, 70), (70, 220, 120)
_HUGE_SIZE = 3 * 10**8  # bytes
_MIN_REFERENCE_SIDE = 1333
_MASK_ALPHA = 105
_MAX_LABEL_AREA_FRACTION = 0.15
_GOLDEN_RATIO = 0.618034

_SHEET_WIDTH = 2000
_SHEET_MAX_ROW_HEIGHT = 380
_SHEET_COLUMNS = 4
_SHEET_IMAGES_PER_SPLIT = 8
_SHEET_CAPTION_HEIGHT = 26
_SHEET_GAP = 8
_SHEET_BACKGROUND = (245, 245, 245)


def get_class_color(label: int, lightness: float = 0.7) -> Color:
    """Return an RGB color whose hue is far from that of adjacent labels."""
    red, green, blue = colorsys.hls_to_rgb((0.13 + label * _GOLDEN_RATIO) % 1, lightness, 0.95)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw_instances(
    image: np.ndarray,
    instances: Instances,
    classes: Sequence[str],
    *,
    score_threshold: float = 0.0,
    max_side: int | None = None,
    min_side: int = 0,
    is_error: np.ndarray | None = None,
) -> Image.Image:
    """Return a copy of an image with instances drawn on it. A mask costs the area of its box.

    Args:
        image: `(H, W, 3)` uint8 RGB.
        instances: In the image's pixels.
        classes: The name of each label.
        score_threshold: Instances with a lower score are not drawn.
        max_side: A larger image is first scaled down to this long side.
        min_side: A smaller image is first scaled up to this long side.
        is_error: `(N,)` flags. If given, errors are red and labeled, and the others are green.
    """
    # Pillow would copy a huge image at four bytes a pixel before downscaling it.
    step = max(1, max(image.shape[:2]) // (max_side or 2**31)) if image.size > _HUGE_SIZE else 1
    canvas = Image.fromarray(image[::step, ::step])
    if max_side is not None:
        canvas.thumbnail((max_side, max_side))
    if max(canvas.size) < min_side:
        canvas = ImageOps.scale(canvas, min_side / max(canvas.size))
    scale = np.array(canvas.size * 2) / (image.shape[1::-1] * 2)
    boxes = (np.nan_to_num(instances.boxes) * scale).clip(0, np.array(canvas.size * 2) - 1)
    scores = np.ones(len(instances)) if instances.scores is None else instances.scores
    # The highest scores are drawn last, on top.
    order = [i for i in np.argsort(scores, kind="stable").tolist() if scores[i] >= score_threshold]
    colors = [get_class_color(label) for label in instances.labels.tolist()]
    labeled = order
    if is_error is not None:
        colors = [_ERROR_COLOR if flag else _CORRECT_COLOR for flag in is_error]
        order.sort(key=lambda index: bool(is_error[index]))
        labeled = [index for index in order if is_error[index]]
    reference_side = _get_reference_side(canvas, boxes[order])
    draw, line_width = ImageDraw.Draw(canvas), math.ceil(reference_side / 450)
    for index in order:
        if instances.masks is not None and (mask := instances.masks[index]) is not None:
            _draw_mask(canvas, mask, colors[index], math.ceil(line_width / 2))
    for index in order:
        corners = np.sort(boxes[index].reshape(2, 2), axis=0).ravel().tolist()
        draw.rectangle(corners, outline=colors[index], width=line_width)
    labels = [(_get_caption(instances, i, classes), colors[i], boxes[i]) for i in reversed(labeled)]
    _draw_labels(canvas, labels, font_size=max(12, round(reference_side / 60)))
    return canvas


def _get_reference_side(canvas: Image.Image, boxes: np.ndarray) -> float:
    """Return the length that lines and text scale with: less if they would cover small objects."""
    object_side = np.median(np.abs(boxes[:, 2:] - boxes[:, :2]).max(axis=1)) if len(boxes) else 0
    return min(max(canvas.size), max(_MIN_REFERENCE_SIDE, 12 * float(object_side)))


def _get_caption(instances: Instances, index: int, classes: Sequence[str]) -> Caption:
    name = classes[instances.labels[index]]
    if instances.scores is not None:
        return name, f"{instances.scores[index]:.2f}"
    return name, "(crowd)" if instances.crowd is not None and instances.crowd[index] else ""


def _draw_labels(
    canvas: Image.Image, labels: list[tuple[Caption, Color, np.ndarray]], font_size: int
) -> None:
    """Draw the labels that fit without overlap, and at least one per class."""
    remaining_area = _MAX_LABEL_AREA_FRACTION * math.prod(canvas.size)
    occupied, drawn_names = np.zeros((0, 4), int), set()
    for caption, color, box in labels:
        if remaining_area < 0 and caption[0] in drawn_names:
            continue
        label = render_label(caption, font_size, color)
        candidates = _get_label_positions(box, label.size, canvas.size)
        is_disjoint = (candidates[:, None, :2] >= occupied[:, 2:]) | (
            candidates[:, None, 2:] <= occupied[:, :2]
        )
        is_free = np.all(np.any(is_disjoint, axis=2), axis=1)
        if is_free.any() or caption[0] not in drawn_names:
            position = candidates[is_free.argmax()]
            canvas.paste(label, tuple(position[:2].tolist()))
            occupied = np.vstack([occupied, position])
            remaining_area -= math.prod(label.size)
            drawn_names.add(caption[0])


def _get_label_positions(
    box: np.ndarray, label_size: tuple[int, int], canvas_size: tuple[int, int]
) -> np.ndarray:
    """Return xyxy positions for a label at its box's corners, in order of preference."""
    (x1, y1, x2, y2), (width, height) = box.astype(int), label_size
    origins = [(x, y) for x in (x1, x2 + 1 - width) for y in (y1 - height, y2, y1, y2 - height)]
    clipped = np.minimum(origins, np.subtract(canvas_size, label_size)).clip(min=0)
    return np.hstack([clipped, clipped + label_size])


def _draw_mask(canvas: Image.Image, rle: RLE, color: Color, outline_width: int) -> None:
    height, width = rle["size"]
    mask = RLEMasks.from_rles([rle], height, width)
    if canvas.size != (width, height):
        rows = _get_nearest_indices(height, canvas.height)
        mask = mask.resample(rows, _get_nearest_indices(width, canvas.width))
    patch, left, top = mask.patch(0)
    if patch.size:
        padded, shift = np.pad(patch, outline_width), 2 * outline_width
        interior = padded[shift:, shift:] & padded[shift:, :-shift]
        interior &= padded[:-shift, shift:] & padded[:-shift, :-shift]
        alpha = np.where(interior, np.uint8(_MASK_ALPHA), np.uint8(255)) * patch
        canvas.paste(color, (left, top), Image.fromarray(alpha))


def _get_nearest_indices(size: int, new_size: int) -> np.ndarray:
    return ((np.arange(new_size) + 0.5) * size / new_size).astype(int)


def write_contact_sheet(dataset: Dataset, path: Path) -> None:
    """Write one image with evenly spaced samples of each split and their annotations."""
    image_paths = (file for split in dataset.splits.values() for file in split.paths)
    if path.exists() and any(map(path.samefile, image_paths)):
        raise ConfigError(f"{path} is one of the dataset's images. Choose another --sheet.")
    if not (image_format := Image.registered_extensions().get(path.suffix.lower())):
        raise ConfigError(f"--sheet {path} needs an image suffix, such as .jpg or .png.")
    sheet = _draw_contact_sheet(dataset)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            sheet.save(temporary_path, image_format, quality=90)
    except (OSError, ValueError, KeyError) as error:
        raise ConfigError(f"cannot write {path}: {error}. Choose another --sheet.") from None


def _draw_contact_sheet(dataset: Dataset) -> Image.Image:
    rows = [
        list(_draw_sheet_row(name, split, indices, dataset.classes))
        for name, split in dataset.splits.items()
        for indices in _select_sheet_rows(split)
    ]
    heights = [max(tile.height for tile in row) + _SHEET_GAP for row in rows]
    width = max(sum(tile.width + _SHEET_GAP for tile in row) for row in rows)
    sheet = Image.new("RGB", (width + _SHEET_GAP, sum(heights) + _SHEET_GAP), _SHEET_BACKGROUND)
    top = _SHEET_GAP
    for row, height in zip(rows, heights, strict=True):
        left = _SHEET_GAP
        for tile in row:
            sheet.paste(tile, (left, top))
            left += tile.width + _SHEET_GAP
        top += height
    return sheet


def _select_sheet_rows(split: Split) -> list[np.ndarray]:
    annotated = np.flatnonzero(split.instances_per_image)
    indices = annotated if len(annotated) else np.arange(len(split))
    positions = np.linspace(0, len(indices) - 1, min(len(indices), _SHEET_IMAGES_PER_SPLIT))
    selected = indices[positions.round().astype(int)]
    return [selected[i : i + _SHEET_COLUMNS] for i in range(0, len(selected), _SHEET_COLUMNS)]


def _draw_sheet_row(
    split_name: str, split: Split, indices: np.ndarray, classes: Sequence[str]
) -> Iterator[Image.Image]:
    classes = list(dict.fromkeys([*classes, *split.annotations.categories.names]))
    aspect_ratios = np.divide(*split.image_sizes[indices].T)
    height = min(_SHEET_MAX_ROW_HEIGHT, _SHEET_WIDTH / aspect_ratios.sum())
    for index, aspect_ratio in zip(indices, aspect_ratios, strict=True):
        side = max(1, round(height * max(aspect_ratio, 1)))
        image = read_image(split.get_image_path(index), split.get_image_size(index))
        instances = split.get_instances(index, classes)
        drawing = draw_instances(image, instances, classes, max_side=side, min_side=side)
        name, max_length = split.get_image_name(index), max(8, drawing.width // 9 - 8)
        caption = f"{split_name}:", name if len(name) <= max_length else f"…{name[-max_length:]}"
        tile_size = (drawing.width, _SHEET_CAPTION_HEIGHT + drawing.height)
        tile = Image.new("RGB", tile_size, _SHEET_BACKGROUND)
        tile.paste(render_label(caption, 14, _SHEET_BACKGROUND), (0, 4))
        tile.paste(drawing, (0, _SHEET_CAPTION_HEIGHT))
        yield tile
