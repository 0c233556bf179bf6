"""Install the project as users do, and run the quickstart outside the checkout.

    python tools/check_install.py wheel
    python tools/check_install.py sdist git --short --reuse-packages
    python tools/check_install.py wheel --onedl --parity
    python tools/check_install.py wheel --python python3.10 --torch 2.11 --parity

Each check creates a temporary environment, which is removed afterwards unless --keep is given.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
PROJECT_DIRECTORIES = ("configs", "docs", "examples", "swin_det", "tests", "tools")
PARITY_TESTS = [
    "tests/models/test_against_mmdet.py",
    "tests/models/test_against_torchvision.py",
    "tests/configs/test_recipes.py",
    "tests/openmmlab/compat",
    "tests/openmmlab/datasets",
    "tests/openmmlab/test_configs.py",
    "tests/openmmlab/test_drop_in.py",
]
MIN_MASK_AP = 0.5
SHORT_RUN_FLAGS = ["--epochs", "1", "--cfg-options", "train_dataloader.dataset.indices=4"]
SHORT_RUN_FLAGS += ["val_dataloader.dataset.indices=2"]


def main() -> None:
    arguments = parse_arguments()
    for source in arguments.sources:
        directory = Path(tempfile.mkdtemp(prefix="swin-det-install-"))
        try:
            check_install(source, directory, arguments)
        finally:
            if arguments.keep:
                print(f"The environment is in {directory}.")
            else:
                shutil.rmtree(directory)
        print(f"The {source} install works.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("sources", nargs="+", choices=["wheel", "sdist", "git"], help="git installs HEAD")
    add("--python", default=sys.executable, help="the interpreter to install for")
    add("--torch", metavar="X.Y", help="install this release of PyTorch")
    add("--onedl", action="store_true", help="install into an existing OneDL stack")
    add("--keep", action="store_true", help="leave the environment in place")
    add("--short", action="store_true", help="train for a few steps only")
    add("--parity", action="store_true", help="also run the parity tests on the installed package")
    add("--reuse-packages", action="store_true", help="reuse this environment's dependencies")
    arguments = parser.parse_args()
    if arguments.reuse_packages and (arguments.torch or arguments.python != sys.executable):
        parser.error("--reuse-packages cannot be combined with --python or --torch")
    return arguments


def check_install(source: str, directory: Path, arguments: argparse.Namespace) -> None:
    scripts = directory / "venv" / "bin"
    run_command(directory, arguments.python, "-m", "venv", "--without-pip", scripts.parent)
    if arguments.reuse_packages:
        link_packages(directory, excluded=["mmdet", "mmengine"] if arguments.onedl else [])
    install = [sys.executable, "-m", "pip", "--python", f"{scripts}/python", "install", "--quiet"]
    install += ["--no-compile", "--disable-pip-version-check"]
    pins = [f"torch=={arguments.torch}.*"] if arguments.torch else []
    project = build_package(source, directory)
    if arguments.onedl:
        run_command(directory, *install, "onedl-mmdetection[torch]", "onedl-mmengine", *pins)
        run_command(directory, *install, "--no-deps", "mmcv-lite==2.1.0", project)
        run_command(directory, *install, *read_documented_requirements())
    else:
        run_command(directory, *install, project, *pins)

    run_command(directory, scripts / "swin-det", "env")
    train_quickstart(directory, scripts / "swin-det", arguments.short)
    if arguments.parity:
        run_command(directory, *install, "pytest", "hypothesis")
        # A copy, so that the tests import the installed package and not the checkout.
        shutil.copytree(REPOSITORY / "tests", directory / "tests")
        shutil.copy(REPOSITORY / "setup.cfg", directory)
        run_command(directory, scripts / "python", "-m", "pytest", "-q", *PARITY_TESTS)


def read_documented_requirements() -> list[str]:
    """Return the requirements that docs/install.md lists for an install with --no-deps."""
    page = (REPOSITORY / "docs" / "install.md").read_text(encoding="utf-8")
    command = page.partition("pip install --no-deps .\npip install ")[2].partition("```")[0]
    return shlex.split(command.replace("\\\n", " "))


def link_packages(directory: Path, excluded: list[str]) -> None:
    """Link this environment's packages into the new one, except the project and `excluded`."""
    linked = directory / "linked"
    linked.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(("swin_det", "__editable__", *excluded)):
            (linked / entry.name).symlink_to(entry)
    (site_packages,) = directory.glob("venv/lib/python*/site-packages")
    (site_packages / "linked.pth").write_text(f"import site; site.addsitedir({str(linked)!r})\n")


def build_package(source: str, directory: Path) -> str:
    """Return the argument for `pip install`."""
    if source == "git":
        return f"git+{REPOSITORY.as_uri()}"
    # Building a copy keeps stale files under build/ out of the package.
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "work_dirs")
    for name in PROJECT_DIRECTORIES:
        shutil.copytree(REPOSITORY / name, directory / "source" / name, ignore=ignored)
    for path in filter(Path.is_file, REPOSITORY.iterdir()):
        shutil.copy(path, directory / "source")
    run_command(
        directory, sys.executable, "-m", "build", "--quiet", f"--{source}", "-o", "dist", "source"
    )
    (artifact,) = (directory / "dist").iterdir()
    return str(artifact)


def train_quickstart(directory: Path, command: Path, short: bool) -> None:
    flags = SHORT_RUN_FLAGS if short else []
    run_command(directory, command, "train", "quickstart.py", "--work-dir", "run", *flags)
    mask_ap = json.loads((directory / "run" / "metrics.json").read_text())["coco/segm_mAP"]
    if not short and mask_ap < MIN_MASK_AP:
        sys.exit(f"The quickstart reached mask AP {mask_ap:.3f}, less than {MIN_MASK_AP}.")


def run_command(directory: Path, *command: str | Path) -> None:
    print("+", *command, flush=True)
    # The first could expose the checkout. With the second, each command would recompile PyTorch.
    unset = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    if status := subprocess.call(command, cwd=directory, env=environment):
        sys.exit(status)


if __name__ == "__main__":
    main()
