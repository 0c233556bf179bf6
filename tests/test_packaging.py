import ast
import configparser
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tools.check_install import read_documented_requirements

ROOT = Path(__file__).parents[1]
SETUP = configparser.ConfigParser()
SETUP.read(ROOT / "setup.cfg")


def test_every_source_and_data_file_is_packaged():
    """They are listed by hand, because the configs live outside `swin_det/`."""
    patterns = ["*.py", *SETUP["options.package_data"]["*"].split(", ")]
    packages = set()
    for directory, parent in (("swin_det", ()), ("configs", ("swin_det",))):
        for path in (ROOT / directory).rglob("*.*"):
            if "__pycache__" not in path.parts and not path.name.startswith("."):
                assert any(path.match(pattern) for pattern in patterns), path
                packages.add(".".join((*parent, *path.parent.relative_to(ROOT).parts)))
    assert set(SETUP["options"]["packages"].split()) == packages


def test_the_install_beside_an_existing_stack_names_every_other_requirement():
    required = SETUP["options"]["install_requires"].strip().splitlines()
    others = [line for line in required if not line.startswith(("torch", "mm"))]
    assert sorted(read_documented_requirements()) == sorted(others)


def test_every_imported_library_is_required():
    listed = SETUP["options"]["install_requires"] + "".join(
        SETUP["options.extras_require"][name] for name in ("onnx", "heic", "video")
    )
    required = {canonicalize_name(Requirement(line).name) for line in listed.splitlines() if line}
    # mmengine brings OpenCV, and PyTorch brings Triton where it runs.
    required |= {"opencv-python", "triton"}
    imported = set()
    for path in (ROOT / "swin_det").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"), feature_version=(3, 10))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                imported.add(node.module.partition(".")[0])
    providers = metadata.packages_distributions()
    for name in imported - {*sys.stdlib_module_names, "swin_det", "mmcv", "mmdet", "mmengine"}:
        assert required & set(map(canonicalize_name, providers.get(name, [name]))), name
