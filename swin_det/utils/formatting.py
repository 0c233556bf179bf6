"""Formatting names and lists for messages."""

import unicodedata
from collections.abc import Sequence


def format_list(items: Sequence[str], max_count: int = 5, separator: str = ", ") -> str:
    """Join the first `max_count` items, followed by "and N more" if there are others."""
    omitted_count = len(items) - max_count
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return separator.join(items[:max_count]) + suffix


def escape_control_characters(text: str) -> str:
    """Return `text` with control characters and lone surrogates as escape sequences."""
    return "".join(
        escape_character(character)
        if unicodedata.category(character) in ("Cc", "Cs")
        else character
        for character in text
    )


def escape_character(character: str) -> str:
    """Return the Python escape sequence of `character`."""
    return character.encode("unicode_escape").decode("ascii")
