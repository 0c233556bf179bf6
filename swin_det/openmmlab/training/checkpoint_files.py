"""Naming, listing and publishing the checkpoint files of a run."""

import hashlib
import io
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from string import Formatter

import torch

from swin_det.checkpoint import read_checkpoint
from swin_det.errors import ConfigError
from swin_det.openmmlab.config.dump import redact_paths
from swin_det.utils.files import write_atomically

# In the run's own directory, a published copy would match the patterns of resumable checkpoints.
PUBLISHED_DIRECTORY = "published"


class CheckpointNames:
    """The mapping between file names and positions, which are a unit and a count.

    Args:
        unit: "epoch" or "iter", the unit that `template` applies to.
        template: `CheckpointHook`'s `filename_tmpl`. The other unit keeps its default name.
    """

    def __init__(self, unit: str, template: str) -> None:
        self._templates = {"epoch": "epoch_{}.pth", "iter": "iter_{}.pth", unit: template}
        if not self._is_valid():
            raise ConfigError(
                f"The checkpoint hook's filename_tmpl is {template!r}. It must be a file name that "
                "has one {} for the count and ends in .pth, such as 'model_{}.pth', and must not "
                f"match best_*.pth or {'iter' if unit == 'epoch' else 'epoch'}_N.pth."
            )

    def format_name(self, unit: str, count: int) -> str:
        """Return the file name of the checkpoint after `count` epochs or iterations."""
        return self._templates[unit].format(count)

    def iter_checkpoints(self, directory: Path) -> Iterator[tuple[Path, str, int]]:
        """Yield the path, unit and count of each periodic checkpoint in `directory`."""
        for path in sorted(directory.iterdir()):
            for unit, count in self._parse_name(path.name):
                yield path, unit, count

    def _parse_name(self, name: str) -> Iterator[tuple[str, int]]:
        for unit, template in self._templates.items():
            pattern = "".join(
                re.escape(literal) + ("" if field is None else r"\s*(\d+)")
                for literal, field, *_ in Formatter().parse(template)
            )
            match = re.fullmatch(pattern, name)
            if match and self.format_name(unit, int(match[1])) == name:
                yield unit, int(match[1])

    def _is_valid(self) -> bool:
        try:
            return all(
                re.fullmatch(r"(?!best_)[^/\\]*\.pth", name := self.format_name(unit, count))
                and list(self._parse_name(name)) == [(unit, count)]
                for unit in self._templates
                for count in (1, 10**6)
            )
        except (AttributeError, LookupError, TypeError, ValueError):
            return False


def publish_checkpoint(path: Path, keys: Collection[str]) -> Path:
    """Write the top-level `keys` of a checkpoint to a file named by its hash. Return its path."""
    checkpoint = {key: value for key, value in read_checkpoint(path).items() if key in keys}
    if "meta" in checkpoint and "optimizer" not in checkpoint:
        checkpoint["meta"]["config"] = redact_paths(checkpoint["meta"]["config"])
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    digest = hashlib.sha256(buffer.getbuffer()).hexdigest()
    output_path = path.parent / PUBLISHED_DIRECTORY / f"{path.stem}-{digest[:8]}.pth"
    output_path.parent.mkdir(exist_ok=True)
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())
    return output_path
