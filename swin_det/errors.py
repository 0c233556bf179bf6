"""Errors that the user can fix. The commands print these without a traceback."""

import difflib
from collections.abc import Iterable


class SwinDetError(Exception):
    """An invalid input. The message names the cause and the fix."""


class ConfigError(SwinDetError, ValueError):
    """An option, flag or config that cannot work."""


class CheckpointError(SwinDetError):
    """Weights that cannot be found, read or loaded into the model."""


class DatasetError(SwinDetError):
    """Annotations or images that cannot be used."""


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return the hint for an unknown `name`: the closest of `choices`, or else all of them."""
    names = list(choices)
    matches = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean {matches[0]!r}?" if matches else f"Choose from: {', '.join(names)}."
