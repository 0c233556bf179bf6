"""Reading sizes from JPEG and PNG headers, several times faster than opening them with Pillow."""

import os
import struct

JPEG_SIGNATURE = b"\xff\xd8"

_HEADER_BYTES = 4096
_JPEG_EXIF_MARKER = 0xFFE1
_JPEG_FRAME_MARKERS = (0xFFC0, 0xFFC1, 0xFFC2)  # baseline, extended and progressive


def read_header_if_complete(path: str) -> bytes | None:
    """Return the first bytes of an 8-bit JPEG or PNG file that has its end marker, or None."""
    with open(path, "rb", buffering=0) as file:
        header = file.read(_HEADER_BYTES)
        file.seek(-min(len(header), 8), os.SEEK_END)
        trailer = file.read(8)
    if header.startswith(JPEG_SIGNATURE):
        return header if trailer.endswith(b"\xff\xd9") else None
    is_complete_png = _is_png(header) and trailer.startswith(b"IEND")
    return header if is_complete_png and not is_16_bit_png(header) else None


def header_has_size(header: bytes, width: int, height: int) -> bool:
    """Return whether a JPEG or PNG header contains that stored size."""
    if _is_png(header):
        return header[16:24] == struct.pack(">II", width, height)
    return max(width, height) < 2**16 and struct.pack(">BHH", 8, height, width) in header


def parse_size_without_exif(header: bytes) -> tuple[int, int] | None:
    """Return the width and height in a JPEG or PNG header, or None if it may have EXIF data."""
    if _is_png(header):
        is_plain = b"IDAT" in header[24:] and b"eXIf" not in header
        return struct.unpack_from(">II", header, 16) if is_plain else None
    offset = len(JPEG_SIGNATURE)
    while offset + 9 <= len(header):
        marker, length, _, height, width = struct.unpack_from(">HHBHH", header, offset)
        if marker in _JPEG_FRAME_MARKERS:
            return width, height
        if marker == _JPEG_EXIF_MARKER or marker < 0xFFC0:
            break
        offset += 2 + length
    return None


def is_16_bit_png(header: bytes) -> bool:
    return _is_png(header) and header[24:25] == b"\x10"


def _is_png(header: bytes) -> bool:
    return header[12:16] == b"IHDR"
