"""A stub for `mmcv._ext`, the compiled extension that mmcv-lite 2.1.0 omits.

`mmdet.models` cannot be imported without it, because mmcv asserts at import time that each op
exists. The stub has an attribute for every name, and implements the ones in `ops.py`.
"""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from swin_det.errors import SwinDetError

MODULE_NAME = "mmcv._ext"
# The modules of `mmcv.ops` whose layers call only ops that the stub implements.
_SUPPLIED_MODULES = (
    "deform_conv",
    "focal_loss",
    "modulated_deform_conv",
    "multi_scale_deform_attn",
    "roi_align",
)


class MissingOpError(SwinDetError, NotImplementedError):
    """A call to an op that only compiled mmcv has. The argument is the op's name."""

    def __str__(self) -> str:
        return (
            f"This model needs mmcv's compiled op {self.args[0]}, which mmcv-lite does not have "
            "and swin-det does not supply. Choose a model without it, or replace mmcv-lite with a "
            "compiled mmcv: see 'Compiled mmcv' in swin-det's docs/install.md."
        )


def install_stub() -> None:
    """Add the stub as the last finder, so that a compiled extension takes precedence."""
    sys.meta_path.append(_StubImporter())


def is_stub_in_use() -> bool:
    """Return whether `mmcv._ext` is the stub and not a compiled extension."""
    spec = importlib.util.find_spec(MODULE_NAME)
    return spec is not None and isinstance(spec.loader, _StubImporter)


def require_supplied_ops(model: Any) -> None:
    """Raise `MissingOpError` if a layer of `model` needs an op that the stub lacks.

    Some ops run only in prediction, or only once the model is trained enough to detect something.
    """
    if not is_stub_in_use():
        return
    for layer_name, layer in model.named_modules():
        for layer_type in type(layer).__mro__:
            package, _, op_name = layer_type.__module__.rpartition(".")
            if package != "mmcv.ops":
                continue
            if op_name == "roi_align" and getattr(layer, "pool_mode", None) == "max":
                op_name = "roi_align with pool_mode='max'"
            calls_extension = hasattr(sys.modules[layer_type.__module__], "ext_module")
            if calls_extension and op_name not in _SUPPLIED_MODULES:
                raise MissingOpError(f"{op_name} (in {layer_name})")


class _StubImporter(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(MODULE_NAME, self) if fullname == MODULE_NAME else None

    def exec_module(self, module: ModuleType) -> None:
        ops = importlib.import_module(f"{__package__}.ops")
        vars(module).update({name: getattr(ops, name) for name in ops.__all__})
        vars(module)["__getattr__"] = _get_missing_op


def _get_missing_op(name: str) -> Callable[..., NoReturn]:
    if name.startswith("_"):  # `inspect` and the import system probe modules for such names.
        raise AttributeError(name)

    def raise_missing_op(*args: Any, **kwargs: Any) -> NoReturn:
        raise MissingOpError(name)

    return raise_missing_op
