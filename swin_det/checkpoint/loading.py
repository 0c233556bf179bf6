"""Extract a state dict from a checkpoint, and load it only after validating every key."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from swin_det.errors import CheckpointError
from swin_det.utils.formatting import format_list

StateDict = dict[str, Tensor]

_WRAPPERS = ("state_dict", "model", "model_state_dict", "model_state", "module", "net", "backbone")
_MAX_NESTING_DEPTH = 8
# The log names these modules as a whole instead of each of their layers.
_GROUPED_MODULE = r"(backbone\.)?stages\.\d+(\.downsample)?"


def extract_state_dict(checkpoint: Mapping[str, Any]) -> StateDict:
    """Return the tensors under the common wrapper keys, or under the only key that has any."""
    for _ in range(_MAX_NESTING_DEPTH):
        children = {key: value for key, value in checkpoint.items() if isinstance(value, Mapping)}
        if wrapper := next((key for key in _WRAPPERS if children.get(key)), None):
            checkpoint = children[wrapper]
            continue
        if state_dict := _select_tensors(checkpoint):
            return state_dict
        candidates = [key for key, value in children.items() if _select_tensors(value)]
        check_single_model(candidates)
        if not candidates:
            break
        checkpoint = children[candidates[0]]
    raise CheckpointError("it contains no model weights. Save them as model.state_dict().")


def check_single_model(prefixes: list[str]) -> None:
    """Raise if a checkpoint has models under more than one of `prefixes`."""
    if len(prefixes) > 1:
        raise CheckpointError(
            f"it contains several models, under {', '.join(map(repr, prefixes))}. "
            "Save the one to load in a separate file."
        )


def strip_prefix(state_dict: StateDict, prefix: str) -> StateDict:
    """Return the entries whose keys start with `prefix`, with the prefix removed."""
    return {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}


def get_module_name(key: str) -> str:
    """Return the name of the module that owns a state-dict key."""
    return key.rpartition(".")[0] or key


@contextmanager
def add_error_context(source: object) -> Iterator[None]:
    """Prefix the message of a `CheckpointError` with the source that is being loaded."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"Cannot load {source}: {error}") from None


@dataclass
class LoadPlan:
    """A state dict to load, and each permitted difference between the checkpoint and the model.

    Attributes:
        state_dict: The tensors to load, under the model's keys.
        adaptations: A description of each change made to the checkpoint's tensors.
        missing_keys: The model's keys that keep their initial values.
        unexpected_keys: The checkpoint's keys that are not loaded.
    """

    state_dict: StateDict
    adaptations: list[str] = field(default_factory=list)
    missing_keys: list[str] = field(default_factory=list)
    unexpected_keys: list[str] = field(default_factory=list)

    def skip_keys(self, missing: list[str], unexpected: list[str]) -> None:
        """Permit these keys to be missing or unexpected, and do not load them."""
        self.missing_keys += missing
        self.unexpected_keys += unexpected
        for key in missing + unexpected:
            self.state_dict.pop(key, None)

    def apply(self, model: nn.Module) -> None:
        """Load the tensors into `model`. On any other difference, raise and leave it unchanged."""
        model_state = model.state_dict()
        self._validate(model_state)
        model_state.update(self.state_dict)  # In place, to keep the modules' version metadata.
        model.load_state_dict(model_state)

    def format_summary(self) -> str:
        """Return the sentences that list the differences in the log."""
        sections = {
            "Adapted": self.adaptations,
            "Newly initialized": self._group_keys(self.missing_keys),
            "Not used": self._group_keys(self.unexpected_keys),
        }
        return "".join(
            f" {title}: {', '.join(dict.fromkeys(items))}."
            for title, items in sections.items()
            if items
        )

    def _group_keys(self, keys: list[str]) -> list[str]:
        pattern = _GROUPED_MODULE
        if not any(".mask_head." in key for key in self.state_dict):
            pattern += "|.*mask_head"
        matches = (re.match(pattern, key) for key in keys)
        return [m[0] if m else get_module_name(key) for m, key in zip(matches, keys, strict=True)]

    def _validate(self, model_state: StateDict) -> None:
        covered_keys = {*self.state_dict, *self.missing_keys}
        errors = {
            "missing": [key for key in model_state if key not in covered_keys],
            "not in the model": [key for key in self.state_dict if key not in model_state],
            "shape mismatch": [
                f"{key} is {tuple(value.shape)} and the model's is {tuple(model_state[key].shape)}"
                for key, value in self.state_dict.items()
                if key in model_state and value.shape != model_state[key].shape
            ],
        }
        lines = [
            f"\n  {title}: {format_list(keys, 3, '; ')}" for title, keys in errors.items() if keys
        ]
        if lines:
            raise CheckpointError(
                f"its weights do not match the model.{''.join(lines)}\n"
                "Build the model with the options or the config that the file was trained with."
            )
        non_finite_keys = [k for k, v in self.state_dict.items() if not v.isfinite().all()]
        if non_finite_keys:
            raise CheckpointError(
                f"it contains NaN or infinite weights ({format_list(non_finite_keys, 3)}), as "
                "after a diverged run. Use an earlier checkpoint."
            )


def _select_tensors(mapping: Mapping[Any, Any]) -> StateDict:
    """Return nothing unless some key is dotted, which tells parameters from a saved loss."""
    tensors = {k: v for k, v in mapping.items() if isinstance(k, str) and isinstance(v, Tensor)}
    return tensors if any("." in key for key in tensors) else {}
