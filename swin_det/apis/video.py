"""Reading and writing video files, through PyAV."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from swin_det.data.validation import check_size_limits
from swin_det.errors import DatasetError
from swin_det.utils.files import write_atomically

VIDEO_SUFFIXES = frozenset(
    {".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"}
    | {".webm", ".wmv"}
)

# FFmpeg detects a format by content, and a playlist could name other files or URLs.
_DEMUXER_OPTIONS = {"format_whitelist": "asf,avi,flv,matroska,mov,mpeg,mpegts,mpegvideo"}
_DEFAULT_FRAME_RATE = 25
_TIME_BASE = Fraction(1, 90_000)
# Containers state a duration that audio or rounding can lengthen.
_MAX_MISSING_SECONDS, _MAX_MISSING_FRACTION = 0.5, 0.2


class VideoFrame(NamedTuple):
    """One upright frame: `(H, W, 3)` uint8 RGB, its index from 0, and its time in seconds."""

    pixels: np.ndarray
    frame_index: int
    time: float


def is_video(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` has the suffix of a video file."""
    return Path(path).suffix.lower() in VIDEO_SUFFIXES


def iter_frames(path: str | os.PathLike[str]) -> Iterator[VideoFrame]:
    """Yield a video's frames in order.

    Raises:
        DatasetError: If it is unreadable, or truncated or corrupt after the frames yielded.
    """
    av, frame_count = _import_av(path), 0
    try:
        with _open_video(av, path) as (container, stream):
            frame_seconds = _get_frame_seconds(stream)
            for frame in _decode_frames(av, container, stream):
                check_size_limits(frame.width, frame.height, os.fspath(path))
                time = frame_count * frame_seconds
                if frame.pts is not None:  # In PyAV 17, `frame.time` is NaN for flushed frames.
                    time = float((frame.pts - (stream.start_time or 0)) * stream.time_base)
                pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                yield VideoFrame(np.ascontiguousarray(pixels), frame_count, time)
                frame_count += 1
            if frame_count == 0:
                raise EOFError("it has no frames")
    except (av.FFmpegError, OSError, EOFError) as error:
        reason = getattr(error, "strerror", None) or error
        problem = f"is truncated or corrupt after {frame_count:,} frames"
        problem = problem if frame_count else "cannot be read as a video"
        raise DatasetError(f"{os.fspath(path)} {problem}: {reason}.") from None


def count_frames(path: str | os.PathLike[str]) -> int:
    """Return the frame count that the header states or implies, for progress; 0 if unknown."""
    try:
        av = _import_av(path)
    except DatasetError:
        return 0
    try:
        with _open_video(av, path) as (container, stream):
            seconds = (container.duration or 0) / av.time_base
            return stream.frames or round(seconds * float(stream.average_rate or 0))
    except (av.FFmpegError, OSError, EOFError):
        return 0


def _get_frame_seconds(stream: Any) -> float:
    return 1 / float(stream.average_rate or _DEFAULT_FRAME_RATE)


def _import_av(path: str | os.PathLike[str]) -> Any:
    try:
        import av
    except ImportError:
        raise DatasetError(
            f"{os.fspath(path)}: reading video needs an extra: pip install 'swin-det[video]'"
        ) from None
    return av


@contextmanager
def _open_video(av: Any, path: str | os.PathLike[str]) -> Iterator[tuple[Any, Any]]:
    # An absolute path cannot be taken for a protocol, as "rtp:1.mp4" would be.
    with av.open(os.path.abspath(path), container_options=_DEMUXER_OPTIONS) as container:
        if (stream := container.streams.best("video")) is None:
            raise EOFError("it has no video stream")
        yield container, stream


def _decode_frames(av: Any, container: Any, stream: Any) -> Iterator[Any]:
    """Yield every decodable frame. Then raise `EOFError` if any is known to be missing."""
    problem: Exception | None = None
    packet_count, end_time = 0, 0.0

    def decode(packet: Any) -> Iterator[Any]:
        nonlocal problem
        for frame in stream.decode(packet):
            if frame.is_corrupt:  # The decoder has concealed the missing data.
                problem = problem or EOFError("a frame is incomplete")
            yield frame

    try:
        for packet in container.demux():
            if not packet.size:
                continue
            if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
                packet_end = float((timestamp + (packet.duration or 0)) * packet.time_base)
                end_time = max(end_time, packet_end)
            if packet.stream is stream:
                packet_count += 1
                if packet.is_corrupt:
                    raise EOFError("a frame is incomplete")
                yield from decode(packet)
    except (av.FFmpegError, EOFError) as error:
        problem = error
    yield from decode(None)  # The decoder holds frames back to reorder them.
    stated_seconds = (container.duration or 0) / av.time_base
    if problem is None and packet_count < stream.frames and container.format.name != "avi":
        problem = EOFError(f"its header states {stream.frames:,} frames")
    tolerance = max(_MAX_MISSING_FRACTION * stated_seconds, 1.5 * _get_frame_seconds(stream))
    if problem is None and 0 < end_time < stated_seconds - min(tolerance, _MAX_MISSING_SECONDS):
        problem = EOFError(f"its header states {stated_seconds:.1f} seconds")
    if problem is not None:
        raise problem


class VideoWriter:
    """Encodes frames as H.264 in MP4. The file appears, complete, when the writer is closed.

    Raises:
        OSError: From any method, if the file cannot be written.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._av = path, _import_av(path)
        self._exit_stack, self._last_pts = ExitStack(), -1
        self._stream: Any = None

    def write_frame(self, pixels: np.ndarray, time: float) -> None:
        """Append `(H, W, 3)` uint8 RGB at `time` seconds, scaled to the first frame's size."""
        if self._stream is None:
            self._exit_stack.enter_context(self._open_stream(*pixels.shape[:2]))
        frame = self._av.VideoFrame.from_ndarray(pixels, format="rgb24")
        self._last_pts = max(round(time / _TIME_BASE), self._last_pts + 1)
        frame.pts, frame.time_base = self._last_pts, _TIME_BASE
        try:
            self._stream.container.mux(self._stream.encode(frame))
        except self._av.FFmpegError as error:
            self._exit_stack.__exit__(type(error), error, None)
            raise

    def close(self) -> None:
        """Flush the encoder, and move the file to `path`."""
        self._exit_stack.close()

    @contextmanager
    def _open_stream(self, height: int, width: int) -> Iterator[None]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with (
                write_atomically(self.path) as temporary_path,
                self._av.open(os.path.abspath(temporary_path), "w", format="mp4") as container,
            ):
                options = dict(preset="veryfast", crf="20")
                stream = container.add_stream("h264", options=options, time_base=_TIME_BASE)
                codec = stream.codec_context
                # Players expect 4:2:0 chroma, which needs even sides.
                codec.width, codec.height = width + width % 2, height + height % 2
                codec.pix_fmt, codec.time_base = "yuv420p", _TIME_BASE
                self._stream = stream
                yield
                container.mux(stream.encode(None))
        except self._av.FFmpegError as error:
            raise OSError(error.errno, error.strerror) from None
