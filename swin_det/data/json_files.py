"""Reading JSON files, and converting their loosely typed values."""

import gc
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from swin_det.errors import DatasetError

Record = dict[str, Any]

MAX_JSON_BYTES = 16 * 2**30
_OTHER_FILE_TYPES = {
    ".xml": "XML. For Pascal VOC, pass the dataset's directory",
    ".txt": "plain text, not JSON",
    ".yaml": "YAML, not JSON",
    ".zip": "an archive. Extract it first",
}


def read_json(
    path: Path, object_hook: Callable[[Record], Any] | None = None, max_bytes: int = MAX_JSON_BYTES
) -> Any:
    """Return the content of a JSON file, or raise a `DatasetError` that says what the file is."""
    try:
        if path.is_dir():
            files = sorted([*path.glob("[!.]*.json"), *path.glob("[!.]*/[!.]*.json")])
            listing = ":" + "".join(f"\n  {file}" for file in files[:10]) if files else "."
            raise DatasetError(f"{path} is a directory. Pass one JSON file{listing}")
        if path.stat().st_size > max_bytes:
            raise DatasetError(
                f"{path} is above the limit of {max_bytes // 2**30} GiB. Split it into parts."
            )
        return json.loads(path.read_bytes(), object_hook=object_hook)
    except OSError as error:
        raise DatasetError(f"cannot read {path}: {error.strerror}.") from None
    except MemoryError:
        raise DatasetError(f"{path} does not fit in memory. Split it into parts.") from None
    except RecursionError:
        raise DatasetError(
            f"{path} nests deeper than Python's JSON parser allows. COCO needs five levels."
        ) from None
    except ValueError as error:
        raise DatasetError(f"{path} {_describe_parse_error(path, error)}") from None


def _describe_parse_error(path: Path, error: ValueError) -> str:
    if file_type := _OTHER_FILE_TYPES.get(path.suffix.lower()):
        return f"is {file_type}."
    if isinstance(error, UnicodeDecodeError):
        return f"is not UTF-8 or UTF-16 text (byte {error.start:,}). Save it as UTF-8."
    if isinstance(error, json.JSONDecodeError):
        text = error.doc.rstrip()
        if not text:
            return "is empty. Export or copy it again."
        if text.lstrip()[0] in "{[" and (error.pos >= len(text) or text[-1] not in "}]"):
            return f"is truncated JSON ({error}). Export or copy it again."
    return f"is not valid JSON ({error}). Fix it at that position, or export it again."


@contextmanager
def pause_gc() -> Iterator[None]:
    """Disable the cycle collector, which takes as long as parsing and finds nothing in JSON."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def require_records(value: Any, subject: str) -> list[Record]:
    """Return `value` as a list of JSON objects. Null is an empty list."""
    records = [] if value is None else value
    if not isinstance(records, list) or not all(type(record) is dict for record in records):
        raise DatasetError(f"{subject} must be a list of objects.")
    return records


def to_float_array(values: Sequence[Any], shape: tuple[int, ...] = ()) -> np.ndarray:
    """Return a `(len(values), *shape)` array, with NaN for each value that does not convert."""
    array = _convert_or_nan(values, (len(values), *shape))
    if np.isnan(array).all():
        for row, value in enumerate(values):
            if value is not None:
                array[row] = _convert_or_nan(value, shape)
    array[np.isinf(array)] = np.nan
    return array


def _convert_or_nan(value: Any, shape: tuple[int, ...]) -> np.ndarray:
    try:
        return np.array(value, dtype=np.float64).reshape(shape)
    except (TypeError, ValueError, OverflowError):
        return np.full(shape, np.nan)


def parse_flag(value: Any) -> bool:
    """Parse a flag such as `iscrowd`, written as a number, a boolean or a string."""
    return bool(value) and str(value).lower() not in ("0", "0.0", "false", "no")
