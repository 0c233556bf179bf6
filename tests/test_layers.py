"""Each layer of the package imports only the layers before it."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "swin_det"
LAYERS = [
    {"errors", "model_zoo"},
    {"utils"},
    {"structures"},
    {"ops"},
    {"checkpoint"},
    {"models"},
    {"timm_models", "torchvision_backbone"},
    {"data"},
    {"evaluation"},
    {"visualization"},
    {"openmmlab"},
    {"apis"},
    {"cli", "launch", "__init__"},
]
TRAINING_MODULES = ("train", "test", "runs", "launch")  # outside openmmlab
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names}
MODULES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))


def list_imports(path):
    """Return every dotted name that the file imports, inside functions too."""
    package, names = ".".join(("swin_det", *path.parent.parts)), []
    for node in ast.walk(ast.parse((PACKAGE / path).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return names


def get_layer(path):
    return path.parts[0].removesuffix(".py")


def test_no_module_imports_a_later_layer():
    violations = [
        f"{path} imports {name}"
        for path in MODULES
        for name in list_imports(path)
        if name.startswith("swin_det.")
        and RANKS.get(name.split(".")[1], 0) > RANKS[get_layer(path)]
    ]
    assert violations == []


@pytest.mark.parametrize(
    ("libraries", "layer"), [({"mmcv", "mmdet", "mmengine"}, "openmmlab"), ({"argparse"}, "cli")]
)
def test_only_one_layer_imports(libraries, layer):
    importers = {
        get_layer(path)
        for path in MODULES
        if any(name.split(".")[0] in libraries for name in list_imports(path))
    }
    assert importers == {layer}


def test_inference_imports_no_training_code():
    for path in MODULES:
        is_training = path.parts[:2] == ("openmmlab", "training") or path.stem in TRAINING_MODULES
        if not is_training:
            assert not [name for name in list_imports(path) if ".openmmlab.training" in name], path
