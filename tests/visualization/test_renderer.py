import sys
import tracemalloc

import numpy as np
import pycocotools.mask
import pytest

from swin_det.structures.instances import Instances
from swin_det.visualization import draw_instances, labels
from swin_det.visualization.labels import render_label
from swin_det.visualization.renderer import get_class_color
from tests.data.helpers import SPECIAL_NAMES, encode_polygons

WHITE = (255, 255, 255)


def build_triangles(boxes, height, width, scores=None):
    masks = [encode_polygons([[x1, y1, x2, y1, x1, y2]], height, width) for x1, y1, x2, y2 in boxes]
    return Instances(np.array(boxes, float), np.zeros(len(boxes), int), scores, masks)


def test_mask_pixels_are_drawn_exactly():
    image, instances = (
        np.zeros((200, 300, 3), np.uint8),
        build_triangles([[50, 60, 250, 180]], 200, 300),
    )
    drawn = np.array(draw_instances(image, instances, ["fig"]))
    inside = np.s_[61:180, 51:250]
    assert np.array_equal(
        drawn.any(axis=2)[inside], pycocotools.mask.decode(instances.masks[0])[inside]
    )
    assert tuple(drawn[180, 250]) == get_class_color(0)
    assert not image.any()


def test_downscaling_transforms_boxes_and_masks():
    instances = build_triangles([[200, 240, 1000, 720]], 800, 1200)
    drawn = np.array(
        draw_instances(np.zeros((800, 1200, 3), np.uint8), instances, ["a"], max_side=300)
    )
    assert drawn.shape == (200, 300, 3) and tuple(drawn[180, 250]) == get_class_color(0)
    assert drawn[115, 145].any() and not drawn[125, 155].any()


def test_upscaling_transforms_boxes_and_masks():
    instances = build_triangles([[10, 12, 50, 36]], 40, 60)
    drawn = np.array(
        draw_instances(np.zeros((40, 60, 3), np.uint8), instances, ["a"], min_side=300)
    )
    assert drawn.shape == (200, 300, 3) and tuple(drawn[180, 250]) == get_class_color(0)
    assert drawn[110, 140].any() and not drawn[130, 160].any()


def test_score_threshold_filters_detections():
    instances = build_triangles([[5, 5, 40, 40]], 50, 50, scores=np.array([0.2]))
    image = np.zeros((50, 50, 3), np.uint8)
    assert np.array(draw_instances(image, instances, ["a"], score_threshold=0.2)).any()
    assert not np.array(draw_instances(image, instances, ["a"], score_threshold=0.21)).any()


def test_mask_memory_is_independent_of_image_size():
    image = np.zeros((4000, 8000, 3), np.uint8)
    boxes = [[700 * n, 300 * n, 700 * n + 600, 300 * n + 600] for n in range(11)]
    instances = build_triangles(boxes, 4000, 8000)
    render_label(["a"], 10, WHITE)  # Fonts are loaded once.
    tracemalloc.start()
    drawn = draw_instances(image, instances, ["a"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert drawn.getpixel((7100, 3100)) != (0, 0, 0) and peak < 4000 * 8000 / 4


@pytest.mark.parametrize(
    "letters", ["榛子", "사과", "りん", "яб", "μή", "تف", "תפ", "सब", "แอ", "饼丝", "আপ", "កខ"]
)
def test_scripts_have_glyphs_without_system_fonts(letters, caplog, monkeypatch):
    """A font draws one replacement glyph for all missing characters; an escape is wide."""
    pytest.importorskip("manimgx_fonts")
    pytest.importorskip("noto_cjk_sans_jp_regular")
    monkeypatch.setenv("MPL_IGNORE_SYSTEM_FONTS", "1")
    first, second = (render_label([letter], 30, WHITE) for letter in letters)
    assert first.tobytes() != second.tobytes() and first.width < 50 and not caplog.records


@pytest.mark.parametrize(
    "name", [*SPECIAL_NAMES, "榛子 تفاحة", "two\nlines\0", "\ud800", "x" * 300]
)
def test_any_name_renders_on_one_line(name):
    label = render_label([name], 20, WHITE)
    assert np.array(label).min() < 60 and label.width < 1000 and label.height < 32


def test_labels_render_without_font_packages(monkeypatch):
    for package in ("manimgx_fonts", "noto_cjk_sans_jp_regular"):
        monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.setenv("MPL_IGNORE_SYSTEM_FONTS", "1")
    monkeypatch.setattr(labels, "_find_packaged_fonts", labels._find_packaged_fonts.__wrapped__)
    assert render_label(["fig 栗"], 20, WHITE) == render_label(["fig \\u6817"], 20, WHITE)


def test_arabic_letters_are_joined():
    pytest.importorskip("matplotlib", minversion="3.11")
    is_dark = np.array(render_label(["سسسس"], 30, WHITE)).min(axis=2) < 128
    columns = np.flatnonzero(is_dark.any(axis=0))
    assert (np.diff(columns) == 1).all()


def test_crowded_image_limits_labels_but_names_every_class():
    boxes = np.array([[x, y, x + 9, y + 9] for x in range(0, 600, 20) for y in range(0, 400, 20)])
    labels = np.r_[1, np.zeros(len(boxes) - 1, int)]
    image = np.zeros((400, 600, 3), np.uint8)
    drawn = np.array(draw_instances(image, Instances(boxes, labels), ["hazelnut", "fig"]))
    rare = render_label(["fig"], 12, get_class_color(1))
    assert drawn.any(axis=2).mean() < 0.35
    assert (drawn == get_class_color(1)).all(axis=2).sum() > rare.width * rare.height / 2


def test_missing_glyph_is_escaped(caplog):
    assert render_label(["\U0010fffd"], 20, WHITE) == render_label(["\\U0010fffd"], 20, WHITE)
    assert "fonts-noto" in caplog.text
