"""A loaded config, and which of its values the user wrote.

Resolution may adapt a value that is inherited from a packaged recipe, but never one that the user
wrote in a config file or in `--cfg-options`.
"""

import ast
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmengine.config import Config

from swin_det.model_zoo import CONFIG_DIR
from swin_det.openmmlab.config.load import load_config
from swin_det.openmmlab.config.tree import ConfigNode, iter_config_items, merge_options

# In a checkout, users' own configs may share the directory of the shipped ones.
_SHIPPED_NAME = re.compile(
    r"(_base_/.+|finetune|quickstart|(\w+_rcnn|retinanet)_swin(v2)?_[tsbl](_w12|_w16|_lsj)?(_3x)?)\.py"
)


@dataclass(frozen=True)
class LoadedConfig:
    """An unresolved config.

    Attributes:
        values: The config with its bases merged in.
        path: Its file, if it has one.
        explicit_paths: The dotted paths of the values that the user wrote.
    """

    values: ConfigNode
    path: Path | None = None
    explicit_paths: frozenset[str] = frozenset()

    @classmethod
    def load(cls, config: str | os.PathLike[str] | Config) -> "LoadedConfig":
        """Load a config by path or by name, or take one that is loaded already."""
        return cls.from_config(config if isinstance(config, Config) else load_config(config))

    @classmethod
    def from_config(cls, config: Config) -> "LoadedConfig":
        """Compare `config` with the packaged recipes that its file inherits from."""
        values, path = config.to_dict(), Path(config.filename) if config.filename else None
        inherited: dict[str, Any] = {}
        explicit_paths: set[str] = set()
        for file in _iter_config_files(path) if path and path.is_file() else ():
            if _is_packaged(file):
                recipe = Config.fromfile(str(file), import_custom_modules=False)
                inherited.update(iter_config_items(recipe.to_dict()))
            elif file.suffix == ".py":
                # A value that repeats the recipe's is visible only in the source text.
                explicit_paths.update(_iter_assigned_paths(ast.parse(file.read_bytes())))
        for key, value in iter_config_items(values):
            if key not in inherited or not _is_equal(inherited[key], value):
                explicit_paths.add(key)
        return cls(values, path, frozenset(explicit_paths))

    @property
    def name(self) -> str:
        """The file name without its suffix."""
        return self.path.stem if self.path else "config"

    def with_options(self, cfg_options: Mapping[str, Any]) -> "LoadedConfig":
        """Return a copy with `--cfg-options` applied."""
        paths = {path for path, _ in iter_config_items(dict(cfg_options))}
        values = merge_options(self.values, cfg_options)
        return replace(self, values=values, explicit_paths=self.explicit_paths | paths)

    def is_explicit(self, path: str) -> bool:
        """Return whether the user wrote the value at `path`, or any value under it."""
        return any(f"{explicit}.".startswith(f"{path}.") for explicit in self.explicit_paths)


def _is_equal(first: Any, second: Any) -> bool:
    # Configs may hold arrays, whose `==` is elementwise.
    return repr(first) == repr(second)


def _is_packaged(file: Path) -> bool:
    file, directory = file.resolve(), CONFIG_DIR.resolve()
    if file.is_relative_to(directory):
        return _SHIPPED_NAME.fullmatch(file.relative_to(directory).as_posix()) is not None
    return ".mim" in file.parts


def _iter_config_files(file: Path) -> Iterator[Path]:
    """Yield `file` and its bases, without descending into packaged configs."""
    yield file
    if not _is_packaged(file):
        for base in Config._get_base_files(str(file)):
            yield from _iter_config_files(Path(Config._get_cfg_path(base, str(file))[0]))


def _iter_assigned_paths(module: ast.Module) -> Iterator[str]:
    """Yield the path of each literal in `target = ...` and `target.update(...)` statements."""
    for statement in module.body:
        match statement:
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    yield from _iter_literal_paths(value, _to_dotted_path(target))
            case ast.Expr(ast.Call(func=ast.Attribute(value=target, attr="update")) as call):
                yield from _iter_literal_paths(call, _to_dotted_path(target))


def _to_dotted_path(target: ast.expr) -> str:
    """Convert `_base_.model["neck"][0]` to `model.neck.0`."""
    return ".".join(re.findall(r"\w+", ast.unparse(target))).removeprefix("_base_.")


def _iter_literal_paths(node: ast.expr, path: str) -> Iterator[str]:
    match node:
        case ast.Constant():
            yield path
        case ast.Call(args=arguments, keywords=keywords):
            for argument in arguments:
                yield from _iter_literal_paths(argument, path)
            for keyword in keywords:
                yield from _iter_literal_paths(keyword.value, f"{path}.{keyword.arg}")
        case ast.Dict(keys=keys, values=values):
            for key, value in zip(keys, values, strict=True):
                yield from _iter_literal_paths(value, f"{path}.{getattr(key, 'value', None)}")
        case ast.List(elts=items) | ast.Tuple(elts=items):
            for index, item in enumerate(items):
                yield from _iter_literal_paths(item, f"{path}.{index}")
