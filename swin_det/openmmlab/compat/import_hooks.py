"""Run a callback when another module is imported, so that `import swin_det` stays light."""

import importlib.util
import pkgutil
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def call_after_import(module_name: str, callback: str) -> None:
    """Call `callback`, given as `module:function`, once `module_name` is imported: now if it is."""
    if module_name in sys.modules:
        pkgutil.resolve_name(callback)()
    else:
        sys.meta_path.insert(0, _CallbackFinder(module_name, callback))


class _CallbackFinder(MetaPathFinder):
    def __init__(self, module_name: str, callback: str) -> None:
        self.module_name, self.callback, self.is_searching = module_name, callback, False

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if fullname != self.module_name or self.is_searching:
            return None
        self.is_searching = True  # The search below queries every finder, including this one.
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self.is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _CallbackLoader(spec.loader, self.callback)
        return spec


class _CallbackLoader(Loader):
    def __init__(self, loader: Loader, callback: str) -> None:
        self.loader, self.callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self.loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ is not None:  # Some libraries inspect the loader's type.
            module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        pkgutil.resolve_name(self.callback)()
