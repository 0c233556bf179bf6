"""The names of `predict`'s outputs, which no search for inputs or datasets may take for data."""

import os
from pathlib import Path

RESULTS_FILE = "predictions.json"
PARTIAL_RESULTS_FILE = "predictions.partial.json"
RESULTS_FILES = (RESULTS_FILE, PARTIAL_RESULTS_FILE)
DRAWINGS_DIRECTORY = "drawn"


def is_drawings_directory(path: Path) -> bool:
    """Return whether `path`, or the target of that link, is an earlier run's `drawn/`."""
    return any(
        directory.name == DRAWINGS_DIRECTORY and os.path.exists(directory.parent / file_name)
        for directory in (path, path.resolve())
        for file_name in RESULTS_FILES
    )
