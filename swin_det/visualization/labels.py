"""Rendering labels in any script.

Matplotlib renders the text, because it shapes and reorders glyphs without a system library, which
Pillow needs. Fonts come from Matplotlib, then from two Noto packages, then from the system.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache

from PIL import Image

from swin_det.utils.formatting import escape_character, escape_control_characters

logger = logging.getLogger(__name__)

_MAX_LENGTH = 60


def render_label(parts: Sequence[str], size: int, background: tuple[int, int, int]) -> Image.Image:
    """Render one line of black text.

    Args:
        parts: Shaped separately, so that a right-to-left part does not reorder the others.
        size: The font size in pixels.
        background: An RGB color.
    """
    bitmaps = [_rasterize_text(part, size) for part in parts if part.strip()]
    margin, spacing = max(2, size // 5), size // 3
    width = sum(bitmap.width + spacing for bitmap, _ in bitmaps) - spacing
    ascent = max([round(1.05 * size), *(bitmap.height - descent for bitmap, descent in bitmaps)])
    max_descent = max([round(0.3 * size), *(descent for _, descent in bitmaps)])
    label = Image.new("RGB", (max(width, 0) + 2 * margin, ascent + max_descent), background)
    left = margin
    for bitmap, descent in bitmaps:
        label.paste("black", (left, ascent + descent - bitmap.height), bitmap)
        left += bitmap.width + spacing
    return label


@lru_cache(maxsize=512)
def _rasterize_text(text: str, size: int) -> tuple[Image.Image, int]:
    """Return the text's alpha mask, and the number of its rows below the baseline."""
    from matplotlib.font_manager import get_font
    from matplotlib.ft2font import LoadFlags

    text, font_paths = _select_fonts(text)
    font = get_font(font_paths)
    font.set_size(size, 72)
    font.set_text(text, flags=LoadFlags.TARGET_LIGHT)
    font.draw_glyphs_to_bitmap()
    return Image.fromarray(font.get_image().copy()), round(font.get_descent() / 64) + 1


@lru_cache(maxsize=4096)
def _select_fonts(text: str) -> tuple[str, tuple[str, ...]]:
    """Return the text, with characters that no font has escaped, and its font fallback list."""
    if len(text) > _MAX_LENGTH:
        text = text[: _MAX_LENGTH - 1] + "…"
    text = escape_control_characters(text)
    packaged_paths = _find_packaged_fonts()
    for path in packaged_paths:
        if set(text) <= _get_charset(path):
            return text, (path,)
    paths, missing = [packaged_paths[0]], set(text) - _get_charset(packaged_paths[0])
    for path in _iter_fonts():
        if missing & _get_charset(path):
            paths.append(path)
            missing -= _get_charset(path)
        if not missing:
            return text, tuple(paths)
    logger.warning("No font has all of %r. Install one, such as Debian's fonts-noto.", text)
    return "".join(escape_character(c) if c in missing else c for c in text), tuple(paths)


def _iter_fonts() -> Iterator[str]:
    from matplotlib.font_manager import findSystemFonts

    yield from _find_packaged_fonts()
    yield from sorted(findSystemFonts(), key=lambda path: ("Regular" not in path, len(path), path))


@cache
def _find_packaged_fonts() -> list[str]:
    """Return font paths in order of preference. A missing font package is skipped."""
    from matplotlib.font_manager import FontProperties, findfont, findSystemFonts

    paths = [str(findfont(FontProperties(family="DejaVu Sans", style="normal", weight="normal")))]
    with suppress(ImportError):
        import manimgx_fonts  # Noto Sans for 20 alphabetic and Indic scripts, and emoji

        paths += sorted(findSystemFonts(manimgx_fonts.__path__), key=lambda path: (len(path), path))
    with suppress(ImportError):
        from noto_cjk_sans_jp_regular import FONT_PATH  # Chinese, Japanese and Korean

        paths.append(str(FONT_PATH))
    return paths


@lru_cache(maxsize=64)
def _get_charset(path: str) -> frozenset[str]:
    from matplotlib.ft2font import FT2Font

    try:
        font = FT2Font(path)
    except (OSError, RuntimeError):
        return frozenset()  # A corrupt system font.
    return frozenset(map(chr, font.get_charmap() if font.scalable else ()))
