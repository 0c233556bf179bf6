"""The files that `predict` writes: their paths, and writing them without losing other content."""

import filecmp
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any

from PIL import Image

from swin_det.apis.inputs import InputFile
from swin_det.data.images import IMAGE_SUFFIXES
from swin_det.errors import ConfigError
from swin_det.utils.files import write_atomically


def get_drawing_name(file: InputFile, page: float | None = None) -> str:
    """Return the path of a file's or a page's drawing, relative to `drawn/`."""
    suffix = file.path.suffix.lower()
    if file.is_video:
        return file.name if suffix == ".mp4" else f"{file.name}.mp4"
    if page is not None:
        return f"{file.name}.page{page:0{len(str(file.image_count))}}.png"
    return f"{file.name}.jpg" if suffix in (".heic", ".heif") else file.name


def iter_drawing_names(file: InputFile) -> Iterator[str]:
    """Yield `get_drawing_name` for each drawing of a file."""
    has_pages = file.image_count > 1 and not file.is_video
    for page in range(1, file.image_count + 1) if has_pages else [None]:
        yield get_drawing_name(file, page)


def get_label_name(file: InputFile, number: float | None = None) -> str:
    """Return the path of the YOLO labels of a file, or of its page or frame `number`."""
    stem = PurePosixPath(file.name).with_suffix("")
    return f"{stem}.txt" if number is None else f"{stem}_{number:06}.txt"


def save_drawing(drawing: Image.Image, path: Path) -> str | None:
    """Write the drawing in the format of its suffix. Return an error message on failure."""
    suffix = path.suffix.lower() if path.suffix.lower() in IMAGE_SUFFIXES else ".png"
    image_format = Image.registered_extensions()[suffix]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            drawing.save(temporary_path, image_format, quality=90, compress_level=1)
    except (OSError, ValueError) as error:
        return f"cannot write the drawing {path}: {error}."
    return None


@contextmanager
def open_editable(path: Path, overwrite: bool, errors: list[Any]) -> Iterator[IO[str]]:
    """Write a text file that the user may have corrected since an earlier run.

    Without `overwrite`, a file with other content is kept, and a message is added to `errors`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(_OtherContentError), write_atomically(path) as temporary_path:
        with temporary_path.open(
            "w", encoding="utf-8", errors="backslashreplace", newline=""
        ) as file:
            yield file
        if path.exists() and not overwrite and not filecmp.cmp(path, temporary_path, shallow=False):
            errors.append(f"kept {path}, which has other content. Replace it with --overwrite.")
            raise _OtherContentError


class _OtherContentError(Exception):
    """Makes `write_atomically` discard its temporary file."""


class JsonArrayWriter:
    """Appends to a JSON array file that is valid after every call, even one that fails.

    The file is created by the first call, so a run that reads nothing replaces nothing.
    """

    _FOOTER = b"\n]\n"

    def __init__(self, path: Path) -> None:
        self._path, self._footer_offset = path, 0

    def append(self, elements: list[str]) -> None:
        """Append JSON-encoded `elements`, all or none."""
        if self._footer_offset == 0:
            with write_atomically(self._path) as temporary_path:
                temporary_path.write_bytes(b"[" + self._FOOTER)
            self._footer_offset = 1
        text = "".join(f",\n{element}" for element in elements).encode()
        text = text[1:] if self._footer_offset == 1 else text  # The first element has no comma.
        try:
            self._write_tail(text)
        except BaseException:
            self._write_tail(b"")  # It needs no new space, so it succeeds on a full disk.
            raise
        self._footer_offset += len(text)

    def close(self) -> None:
        """Flush the file to disk."""
        if self._footer_offset:
            with self._path.open("rb+") as file:
                os.fsync(file.fileno())

    def _write_tail(self, text: bytes) -> None:
        with self._path.open("rb+") as file:
            file.seek(self._footer_offset)
            file.write(text + self._FOOTER)
            file.truncate()


def check_inputs_not_overwritten(inputs: Iterable[Path], outputs: Iterable[Path]) -> None:
    """Raise `ConfigError` if an output is an input, or a link to one."""
    input_ids = set(map(_get_file_id, inputs)) - {None}
    for output in outputs:
        if _get_file_id(output) in input_ids:
            raise ConfigError(
                f"That would overwrite the input {output}. Choose another output directory."
            )


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the device and inode, which all links to one file share."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
