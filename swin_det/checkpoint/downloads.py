"""Download URLs and the zoo's detectors into the cache, once for all processes that share it."""

import hashlib
import logging
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from urllib.request import Request, urlopen

import torch
from filelock import FileLock
from tqdm import tqdm

from swin_det.checkpoint.serialization import read_checkpoint_file
from swin_det.errors import CheckpointError
from swin_det.model_zoo import ZooDetector
from swin_det.utils.files import PARTIAL_SUFFIX, write_atomically

logger = logging.getLogger(__name__)

CONNECT_TIMEOUT_SECONDS = 30.0
READ_TIMEOUT_SECONDS = 60.0
MAX_DOWNLOAD_ATTEMPTS = 2
OFFLINE_HINT = (
    "Without a network, download the file on another machine and pass its path instead "
    "(for the backbone: --cfg-options model.backbone.pretrained=FILE), or train from scratch "
    "(--cfg-options model.backbone.pretrained=None)."
)

_CHUNK_BYTES = 2**20
_TRANSFER_ERRORS = (OSError, HTTPException, ValueError)


class _HashMismatchError(ValueError):
    """A downloaded file does not have the SHA-256 in its name."""


def get_cache_directory() -> Path:
    """Return `$TORCH_HOME/hub/swin_det`."""
    return Path(torch.hub.get_dir(), "swin_det")


def download_url(url: str) -> Path:
    """Return the cached copy of `url`. Only a readable checkpoint is cached."""
    # The key is the whole URL, because base names such as model.pth are not unique.
    path = get_cache_directory() / hashlib.sha256(url.encode()).hexdigest()[:32]
    if path.exists():
        return path
    try:
        with _lock_cache_entry(path):
            if not path.exists():  # Another rank may have downloaded it in the meantime.
                with write_atomically(path) as temporary_path:
                    _fetch_url(url, temporary_path, CONNECT_TIMEOUT_SECONDS)
                    read_checkpoint_file(temporary_path, display_name=url)
    except _TRANSFER_ERRORS as error:
        raise CheckpointError(f"Cannot download {url}: {error}. {OFFLINE_HINT}") from error
    return path


def download_detector(
    detector: ZooDetector, connect_timeout: float = CONNECT_TIMEOUT_SECONDS
) -> Path:
    """Return the cached file of a zoo detector, downloading it unless its hash matches.

    Args:
        detector: An entry of `DETECTORS`.
        connect_timeout: The seconds allowed until the response's headers arrive.
    """
    path = get_cache_directory() / detector.file_name
    try:
        # A valid file needs no lock, so the cache may be read-only.
        if not _has_hash(path, detector.hash_prefix):
            with _lock_cache_entry(path):
                if not _has_hash(path, detector.hash_prefix):
                    _fetch_verified_file(detector, path, connect_timeout)
    except _TRANSFER_ERRORS as error:
        raise CheckpointError(
            f"Cannot download {detector.name} from {detector.url}: {error}. "
            f"Download it on another machine and save it as {path}"
        ) from error
    return path


def _fetch_verified_file(detector: ZooDetector, path: Path, connect_timeout: float) -> None:
    if path.exists():
        logger.warning("%s does not have the SHA-256 in its name: downloading it again.", path)
    logger.info("Downloading %s from %s", detector.name, detector.url)
    for attempt in range(1, MAX_DOWNLOAD_ATTEMPTS + 1):
        try:
            with write_atomically(path) as temporary_path:
                _fetch_url(detector.url, temporary_path, connect_timeout)
                if not _has_hash(temporary_path, detector.hash_prefix):
                    raise _HashMismatchError(
                        "the download is truncated or altered (its SHA-256 does not start with "
                        f"{detector.hash_prefix})"
                    )
            return
        except (_HashMismatchError, HTTPException, ConnectionResetError) as error:
            if attempt == MAX_DOWNLOAD_ATTEMPTS:
                raise
            logger.warning("Downloading %s again: %s.", detector.name, error)


def _has_hash(path: Path, hash_prefix: str) -> bool:
    """Return whether `path` is a file whose SHA-256 starts with `hash_prefix`."""
    if not path.is_file():
        return False
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest().startswith(hash_prefix)


@contextmanager
def _lock_cache_entry(path: Path) -> Iterator[None]:
    """Lock `path` across processes, and remove the partial files of killed downloads."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        for partial_path in path.parent.glob(f".{path.name[:64]}.*{PARTIAL_SUFFIX}"):
            partial_path.unlink()
        yield


def _fetch_url(url: str, path: Path, connect_timeout: float) -> None:
    """Write the body of `url` to `path`, with a progress bar if stderr is a terminal."""
    with _open_url(url, connect_timeout) as response, path.open("wb") as file:
        byte_count = int(response.headers.get("Content-Length") or 0) or None
        progress_bar = tqdm.wrapattr(file, "write", byte_count, desc="Downloading", disable=None)
        with progress_bar as tracked_file:
            shutil.copyfileobj(response, tracked_file, _CHUNK_BYTES)


def _open_url(url: str, connect_timeout: float) -> HTTPResponse:
    """Open `url` in a thread: `urlopen`'s timeout is per address, and excludes name resolution."""
    request = Request(url, headers={"User-Agent": "swin-det"})
    response: Future[HTTPResponse] = Future()

    def send_request() -> None:
        try:
            response.set_result(urlopen(request, timeout=READ_TIMEOUT_SECONDS))
        except Exception as error:  # `response.result` raises it in the calling thread.
            response.set_exception(error)

    thread = threading.Thread(target=send_request, daemon=True)
    thread.start()
    thread.join(connect_timeout)
    if not response.done():
        raise TimeoutError(f"no response within {connect_timeout:g} seconds")
    return response.result()
