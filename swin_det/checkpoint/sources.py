"""Resolve a file, work dir, zoo name, URL or Hugging Face repository to a local checkpoint file."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

from swin_det.checkpoint.downloads import OFFLINE_HINT, download_detector, download_url
from swin_det.checkpoint.serialization import Checkpoint, read_checkpoint_file
from swin_det.errors import CheckpointError, format_suggestion
from swin_det.model_zoo import DETECTOR_ALIASES, DETECTORS, ZooDetector, find_detector

CheckpointSource = str | os.PathLike[str]

HUB_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
HUB_CONFIG_FILE = "config.json"

_FILE_SUFFIXES = (".pth", ".pt", ".bin", ".safetensors", ".ckpt", ".pkl", ".tar", ".onnx")
_REPOSITORY_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_DETECTOR_NAME = re.compile(r"coco[\w-]*", re.IGNORECASE)
_MODEL_NAME = re.compile(r"(swin[\w-]*(\.ms_\w+)?|imagenet[\w-]*)", re.IGNORECASE)


def read_checkpoint(source: CheckpointSource) -> Checkpoint:
    """Return a checkpoint's tensors and plain data, on the CPU, without executing code from it.

    Args:
        source: Anything that `find_weights` accepts.
    """
    path = find_weights(source)
    checkpoint = read_checkpoint_file(path)
    for detector in DETECTORS.values():
        if path.name == detector.file_name:
            checkpoint["meta"] = {**(checkpoint.get("meta") or {}), "zoo_name": detector.name}
    return checkpoint


def get_zoo_detector(checkpoint: Mapping[str, Any]) -> ZooDetector | None:
    """Return the zoo's detector whose file `read_checkpoint` read `checkpoint` from, or None."""
    meta = checkpoint.get("meta")
    return find_detector(meta.get("zoo_name")) if isinstance(meta, Mapping) else None


def find_weights(source: CheckpointSource) -> Path:
    """Like `find_checkpoint`, but also download `owner/name` from the Hugging Face hub."""
    if isinstance(source, str) and not os.path.exists(source):
        if _REPOSITORY_ID.fullmatch(source) and not source.endswith(_FILE_SUFFIXES):
            return _download_repository(source)
        if _MODEL_NAME.fullmatch(source):
            raise CheckpointError(
                f"There is no checkpoint at {source}: no such file or directory. For published "
                'weights, pass "imagenet" or a repository with its owner, such as '
                '"timm/swin_tiny_patch4_window7_224.ms_in1k".'
            )
    return find_checkpoint(source)


def find_checkpoint(path: CheckpointSource, prefer: Literal["best", "last"] = "best") -> Path:
    """Return the local checkpoint file for a file, a work dir, a zoo name or a URL.

    Args:
        path: A zoo name or a URL is downloaded into the cache once. A local file or work dir takes
            precedence over a zoo name.
        prefer: Which checkpoint of a work dir to return. "best" falls back to the last one.
    """
    if not isinstance(path, str | os.PathLike) or path == "":
        raise CheckpointError(f"Expected the path or URL of a checkpoint, not {path!r}.")
    if isinstance(path, str) and path.startswith(("http://", "https://")):
        return download_url(path)
    local_path = Path(os.path.expanduser(path))
    if file := _find_local_file(local_path, prefer):
        return file
    # A directory without a checkpoint, such as a dataset in ./coco, does not shadow a zoo name.
    if prefer == "best" and (detector := find_detector(path)):
        return download_detector(detector)
    if not os.path.exists(local_path):
        message = f"There is no checkpoint at {path}: no such file or directory."
        if prefer == "best" and _DETECTOR_NAME.fullmatch(str(path)):
            suggestion = format_suggestion(str(path).lower(), [*DETECTOR_ALIASES, *DETECTORS])
            message += f" It is not a name in `swin-det models` either. {suggestion}"
        raise CheckpointError(message)
    if any(local_path.glob("*.index.json")):
        raise CheckpointError(
            f"The weights in {path} are split into shards. Save them again as one file, "
            "with a larger max_shard_size."
        )
    description = "last checkpoint" if prefer == "last" else "checkpoint"
    raise CheckpointError(
        f"The directory {path} contains no {description}. "
        "Pass the work dir of a run that has saved one, or the file itself."
    )


def _find_local_file(path: Path, prefer: Literal["best", "last"]) -> Path | None:
    if not os.path.isdir(path):
        return path if os.path.exists(path) else None
    last = _find_last(path)
    if prefer == "last":
        return last
    best = _select_latest(path.glob("best_*.pth"))
    if last and not best:  # The checkpoint hook's `out_dir` may be another directory.
        best = _select_latest(last.parent.glob("best_*.pth"))
    return best or last or _find_hub_file(path)


def _select_latest(paths: Iterable[Path]) -> Path | None:
    """Compare the epoch or iteration in the name: copying a directory resets its timestamps."""
    return max(
        paths, key=lambda p: ([*map(int, re.findall(r"\d+$", p.stem))], p.name), default=None
    )


def _find_last(work_dir: Path) -> Path | None:
    pointer_file = work_dir / "last_checkpoint"
    if pointer_file.is_file():
        stored_path = os.fsdecode(pointer_file.read_bytes()).strip()
        # The base name comes first: the stored path is stale once the work dir is moved or copied.
        for candidate in (work_dir / PureWindowsPath(stored_path).name, Path(stored_path)):
            if os.path.isfile(candidate):
                return candidate
    return _select_latest([*work_dir.glob("epoch_*.pth"), *work_dir.glob("iter_*.pth")])


def _find_hub_file(directory: Path) -> Path | None:
    return next(filter(Path.is_file, (directory / name for name in HUB_WEIGHT_FILES)), None)


def _download_repository(repository: str) -> Path:
    """Return a repository's weight file, after also downloading its config.json if it has one."""
    from huggingface_hub import errors, hf_hub_download

    failures: list[Exception] = []
    for file_name in HUB_WEIGHT_FILES:
        try:
            path = Path(hf_hub_download(repository, file_name))
        except Exception as error:  # The HTTP library and its exceptions differ between versions.
            failures.append(error)
            continue
        with suppress(errors.EntryNotFoundError, OSError):
            hf_hub_download(repository, HUB_CONFIG_FILE)
        return path
    raise CheckpointError(_describe_hub_failures(repository, failures)) from failures[0]


def _describe_hub_failures(repository: str, failures: list[Exception]) -> str:
    from huggingface_hub import errors

    if isinstance(failures[0], errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{repository} is neither a local path nor a Hugging Face repository that you can "
            "read. Check its spelling; for a private or gated one, run `hf auth login`."
        )
    for failure in failures:
        if isinstance(failure, errors.LocalEntryNotFoundError):
            reason = "the hub cannot be reached or denies access, and it is not in the cache"
        elif not isinstance(failure, errors.EntryNotFoundError):
            reason = str(failure).strip().partition("\n")[0]
        else:
            continue
        return f"Cannot download https://huggingface.co/{repository}: {reason}. {OFFLINE_HINT}"
    return (
        f"The repository {repository} has no {' or '.join(HUB_WEIGHT_FILES)}. "
        "Pass the download URL of the weight file."
    )
