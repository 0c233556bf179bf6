"""Mixed precision on any device, layer-wise learning rates, and merged parameter groups."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from mmdet.registry import OPTIM_WRAPPER_CONSTRUCTORS, OPTIM_WRAPPERS
from mmengine.optim import AmpOptimWrapper, DefaultOptimWrapperConstructor, OptimWrapper

from swin_det.errors import ConfigError, format_suggestion

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_PER_PARAMETER_KEYS = ("params", "param_names")
# The scheduler attributes that hold one value for each group of the optimizer wrapper.
_PER_GROUP_KEYS = ("base_values", "_last_value", "min_values")
_STAGE_PARAMETER = re.compile(r"backbone\.stages\.(?P<stage>\d+)\.(blocks\.(?P<block>\d+)\.)?")
_EMBEDDING_PREFIXES = ("backbone.patch_embed.", "backbone.absolute_pos_embed")

StateDict = dict[str, Any]


@OPTIM_WRAPPERS.register_module()
class SwinAmpOptimWrapper(AmpOptimWrapper):
    """`AmpOptimWrapper` that also runs on a CPU, and scales the loss only for float16.

    Args:
        dtype: "bfloat16" or "float16".
        loss_scale: "dynamic", a fixed scale, or the arguments of `torch.amp.GradScaler`.
        **options: The arguments of `OptimWrapper`.
    """

    def __init__(
        self,
        dtype: str = "bfloat16",
        loss_scale: str | float | dict[str, Any] = "dynamic",
        **options: Any,
    ) -> None:
        if dtype not in _DTYPES:
            raise ConfigError(
                f"Unknown mixed precision {dtype!r}. {format_suggestion(dtype, _DTYPES)}"
            )
        # AmpOptimWrapper's constructor asserts that there is an accelerator.
        OptimWrapper.__init__(self, **options)
        self.cast_dtype = _DTYPES[dtype]
        self._device_type = self.optimizer.param_groups[0]["params"][0].device.type
        self._scale_update_param = None
        scaler_options = dict(loss_scale) if isinstance(loss_scale, dict) else {}
        if isinstance(loss_scale, int | float):
            self._scale_update_param = scaler_options["init_scale"] = float(loss_scale)
        scaler_options.setdefault("enabled", dtype == "float16")
        self.loss_scaler = torch.amp.GradScaler(self._device_type, **scaler_options)

    @contextmanager
    def optim_context(self, model: torch.nn.Module) -> Iterator[None]:
        autocast = torch.autocast(self._device_type, self.cast_dtype)
        with OptimWrapper.optim_context(self, model), autocast:
            yield


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class SwinLayerDecayConstructor(DefaultOptimWrapperConstructor):
    """Multiplies each learning rate by `paramwise_cfg.decay_rate` for each layer above its own.

    The layers are the embeddings, each block, and everything after the last block. A patch merging
    belongs to the block before it. The other keys of `paramwise_cfg` apply as usual.
    """

    def add_params(
        self,
        params: list[dict[str, Any]],
        module: torch.nn.Module,
        prefix: str = "",
        **options: Any,
    ) -> None:
        super().add_params(params, module, prefix, **options)
        if prefix:  # mmengine calls this method for each submodule too.
            return
        decay_rate = self.paramwise_cfg.get("decay_rate")
        if not (isinstance(decay_rate, int | float) and 0 < decay_rate <= 1):
            raise ConfigError(
                f"optim_wrapper.paramwise_cfg.decay_rate must be in (0, 1], not {decay_rate!r}."
            )
        exponents = _compute_decay_exponents(module)
        for group in params:
            group.setdefault("lr", self.base_lr)
            group["lr"] *= decay_rate ** exponents[group["params"][0]]


def _compute_decay_exponents(detector: Any) -> dict[torch.nn.Parameter, int]:
    """Return the number of layers above each parameter's."""
    stages = getattr(getattr(detector, "backbone", None), "stages", ())
    if not (stages and all(hasattr(stage, "blocks") for stage in stages)):
        raise ConfigError(
            "SwinLayerDecayConstructor needs a SwinBackbone or mmdet's SwinTransformer as "
            "model.backbone. Remove optim_wrapper.constructor."
        )
    # The number of blocks before each stage, and then the total.
    offsets = [0, *accumulate(len(stage.blocks) for stage in stages)]
    top_layer = offsets[-1] + 1

    def get_layer_index(name: str) -> int:
        if match := _STAGE_PARAMETER.match(name):
            stage, block = int(match["stage"]), match["block"]
            return offsets[stage + 1] if block is None else offsets[stage] + int(block) + 1
        return 0 if name.startswith(_EMBEDDING_PREFIXES) else top_layer

    return {
        parameter: top_layer - get_layer_index(name)
        for name, parameter in detector.named_parameters()
    }


class MergedParamGroups:
    """Merges an optimizer's parameter groups that have equal settings, in place.

    With a `paramwise_cfg`, mmengine makes one group for each parameter, and PyTorch launches its
    fused update once for each group. Checkpoints keep the unmerged layout, which does not depend
    on the settings' values: `split_state` and `merge_state` convert to and from it.

    Args:
        optimizer: An optimizer that has not stepped yet and has no schedulers.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._original_groups = [dict(group) for group in optimizer.param_groups]
        settings = [_get_settings(group) for group in self._original_groups]
        unique_settings = [value for i, value in enumerate(settings) if settings.index(value) == i]
        # For each original group, the index of its merged group.
        self._merged_index = [unique_settings.index(value) for value in settings]
        # For each merged group, the indices of its original groups.
        self._members = [
            [i for i, index in enumerate(self._merged_index) if index == merged_index]
            for merged_index in range(len(unique_settings))
        ]
        optimizer.param_groups[:] = self._merge_groups(self._original_groups)
        self._merged_parameters = [p for group in optimizer.param_groups for p in group["params"]]

    def split_state(self, state: StateDict) -> StateDict:
        """Convert an optimizer wrapper's state dict to the unmerged layout."""
        parameters = [p for group in self._original_groups for p in group["params"]]
        index_of = {parameter: index for index, parameter in enumerate(parameters)}
        groups = [
            {**original, **_get_settings(state["param_groups"][index])}
            | {"params": [index_of[parameter] for parameter in original["params"]]}
            for original, index in zip(self._original_groups, self._merged_index, strict=True)
        ]
        moments = {index_of[self._merged_parameters[i]]: v for i, v in state["state"].items()}
        return {**state, "state": dict(sorted(moments.items())), "param_groups": groups}

    def merge_state(self, state: StateDict) -> StateDict:
        """Convert an unmerged state dict to one that the optimizer wrapper can load."""
        # PyTorch matches saved indices to parameters by position, so they need no renumbering.
        return {**state, "param_groups": self._merge_groups(state["param_groups"])}

    def split_scheduler_state(self, state: StateDict) -> StateDict:
        """Convert a scheduler's state dict to the unmerged layout."""
        return _select_groups(state, self._merged_index, len(self._members))

    def merge_scheduler_state(self, state: StateDict) -> StateDict:
        """Convert a scheduler's unmerged state dict to the merged layout."""
        first_members = [members[0] for members in self._members]
        return _select_groups(state, first_members, len(self._merged_index))

    def _merge_groups(self, groups: list[StateDict]) -> list[StateDict]:
        merged_groups = []
        for members in self._members:
            merged = dict(groups[members[0]])
            for key in merged.keys() & _PER_PARAMETER_KEYS:
                merged[key] = [item for index in members for item in groups[index].get(key, ())]
            merged_groups.append(merged)
        return merged_groups


def _get_settings(group: StateDict) -> StateDict:
    return {key: value for key, value in group.items() if key not in _PER_PARAMETER_KEYS}


def _select_groups(state: StateDict, indices: list[int], group_count: int) -> StateDict:
    # The wrapper's `base_param_settings` is an extra group after the optimizer's.
    return state | {
        key: [*(state[key][index] for index in indices), *state[key][group_count:]]
        for key in state.keys() & _PER_GROUP_KEYS
    }


def merge_param_groups(
    wrapper: Any, scheduler_configs: list[StateDict]
) -> MergedParamGroups | None:
    """Merge the wrapper's parameter groups, unless something depends on their layout."""
    optimizer = vars(wrapper).get("optimizer")
    # Other optimizers, such as ZeRO, keep references to the groups.
    if not type(optimizer).__module__.startswith("torch.optim."):
        return None
    for config in scheduler_configs:
        if any(isinstance(config.get(key), list | tuple) for key in ("eta_max", "min_value")):
            return None
    return MergedParamGroups(wrapper.optimizer)
