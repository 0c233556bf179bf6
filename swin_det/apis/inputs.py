"""Finding image and video files, and listing their images, pages and frames in order."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from swin_det.apis.video import VIDEO_SUFFIXES, count_frames, is_video, iter_frames
from swin_det.data.images import IMAGE_SUFFIXES, count_pages, iter_pages
from swin_det.data.prediction_files import RESULTS_FILES, is_drawings_directory
from swin_det.errors import DatasetError
from swin_det.utils.files import walk_directory
from swin_det.utils.formatting import format_list

_MAX_NAMES_SHOWN = 20
_INPUT_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES


@dataclass(frozen=True)
class InputFile:
    """An image or video file.

    Attributes:
        name: Its path from the deepest directory that contains all inputs.
        path: Its absolute path.
        image_count: Its number of pages, or an estimate of its number of frames.
    """

    name: str
    path: Path
    image_count: int

    @property
    def is_video(self) -> bool:
        return is_video(self.path)


@dataclass
class InputImage:
    """An image file, a page of one, or a frame of a video.

    Attributes:
        file: The file that it is in.
        position: `page` from 1, or `frame` from 0 and `time` in seconds; empty for a whole file.
        decoded: The pixels and the orientation of a page or a frame, until they are preprocessed.
        error: Why it cannot be read.
    """

    file: InputFile
    position: Mapping[str, float] = field(default_factory=dict)
    decoded: tuple[np.ndarray, int] | None = None
    error: str | None = None

    def describe(self) -> str:
        """Return the path, with the page or the frame, for messages."""
        numbers = (f", {key} {value}," for key, value in self.position.items() if key != "time")
        return f"{self.file.path}{''.join(numbers)}"


@dataclass
class InputListing:
    """The result of `find_inputs`, with messages about what is missing and what is skipped."""

    files: list[InputFile] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def find_inputs(inputs: Iterable[str | os.PathLike[str]]) -> InputListing:
    """List the given files, and the images and videos under the given directories.

    Raises:
        DatasetError: If there are none.
    """
    paths, listing = [Path(os.path.abspath(path)) for path in inputs], InputListing()
    if not paths:
        raise DatasetError("Found no images: `inputs` is empty.")
    root = os.path.commonpath([path if path.is_dir() else path.parent for path in paths])
    input_files, other_files, drawing_directories = [], [], []

    def report_error(error: OSError) -> None:
        listing.errors.append(f"cannot list {error.filename}: {error.strerror}.")

    for path in paths:
        if not os.path.exists(path):
            listing.errors.append(f"There is no image or directory at {path}.")
        elif not path.is_dir():
            input_files.append(path)
        else:
            for directory, subdirectories, file_names in walk_directory(path, report_error):
                for name in [n for n in subdirectories if is_drawings_directory(directory / n)]:
                    subdirectories.remove(name)
                    drawing_directories.append(directory / name)
                for file in (directory / name for name in file_names):
                    if file.suffix.lower() in _INPUT_SUFFIXES:
                        input_files.append(file)
                    elif file.name not in RESULTS_FILES:
                        other_files.append(file)

    files = {file.relative_to(root).as_posix(): file for file in input_files}
    # The rarest suffixes come first, so that many label files do not hide one unsupported image.
    suffix_counts = Counter(file.suffix.lower() for file in other_files)
    other_files.sort(key=lambda file: suffix_counts[file.suffix.lower()])
    for description, skipped in (
        (f"files that end in none of {' '.join(sorted(_INPUT_SUFFIXES))}", other_files),
        ("the drawings of earlier runs", drawing_directories),
    ):
        names = dict.fromkeys(path.relative_to(root).as_posix() for path in skipped)
        if shown := [repr(name) for name in names if name not in files]:
            text = format_list(shown, _MAX_NAMES_SHOWN)
            listing.notes.append(f"skipped {description} ({len(shown):,}): {text}")
    if not files:
        raise DatasetError("\n".join([*(listing.errors or ["Found no images."]), *listing.notes]))
    listing.files = [InputFile(name, path, _count_images(path)) for name, path in files.items()]
    return listing


def iter_images(files: Iterable[InputFile]) -> Iterator[InputImage]:
    """Yield each file's images. Pages and frames are decoded here, so a file is parsed once."""
    for file in files:
        try:
            if file.is_video:
                for pixels, frame_index, time in iter_frames(file.path):
                    yield InputImage(file, dict(frame=frame_index, time=time), (pixels, 1))
            elif file.image_count > 1:
                for page, decoded in enumerate(iter_pages(file.path), 1):
                    yield InputImage(file, dict(page=page), decoded)
            else:
                yield InputImage(file)
        except DatasetError as error:
            yield InputImage(file, error=str(error))


def _count_images(path: Path) -> int:
    if is_video(path):
        return count_frames(path)
    if path.suffix.lower() in (".tif", ".tiff"):
        with suppress(DatasetError):  # Reading the file reports it.
            return count_pages(path)
    return 1
