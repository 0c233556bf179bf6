"""The supported combinations of OpenMMLab packages, and errors that explain a broken install.

mmdet 3.3.0 checks some of this with bare assertions, whose advice (install mmcv) needs a compiler.
"""

import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from swin_det.errors import SwinDetError

TORCH_VERSIONS = ">=2.11"
# For each stack and imported package: the distributions that may provide it, and their versions.
STACKS = {
    "OpenMMLab": {
        "mmdet": {"mmdet": "==3.3.*"},
        "mmengine": {"mmengine": "==0.10.*", "mmengine-lite": "==0.10.*"},
        "mmcv": {"mmcv-lite": ">=2.0,<2.2", "mmcv": ">=2.0,<2.2"},
    },
    "OneDL": {
        "mmdet": {"onedl-mmdetection": ">=3.4,<4"},
        "mmengine": {"onedl-mmengine": ">=0.10.8,<1"},
        "mmcv": {"onedl-mmcv": ">=2.0,<3", "mmcv-lite": ">=2.0,<3", "mmcv": ">=2.0,<3"},
    },
}
_DISTRIBUTIONS = sorted(
    {name for stack in STACKS.values() for providers in stack.values() for name in providers}
    | {"mmcv-full"}
)


class StackError(SwinDetError, ImportError):
    """The installed OpenMMLab packages cannot work, or cannot work together."""


def get_installed_version(distribution: str) -> str | None:
    """Return the version of `distribution`, or None if it is not installed."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def get_installed_distributions() -> dict[str, str]:
    """Return the version of each installed distribution of mmdet, mmengine or mmcv."""
    return {name: version for name in _DISTRIBUTIONS if (version := get_installed_version(name))}


def detect_stack() -> str:
    """Return the name of the installed stack, or raise `StackError` if it is unsupported."""
    # pip has not checked this where the package went into an existing stack with --no-deps.
    torch_version = get_installed_version("torch")
    if torch_version and not _is_satisfied("torch", SpecifierSet(TORCH_VERSIONS)):
        raise StackError(
            f"swin-det needs torch{TORCH_VERSIONS}, and this environment has {torch_version}. "
            "Install it in a new environment, or upgrade torch and rebuild any compiled mmcv."
        )
    return identify_stack(get_installed_distributions())


def identify_stack(installed: Mapping[str, str]) -> str:
    """Return the name of the stack that `installed`, a version by distribution, matches."""
    for stack, packages in STACKS.items():
        # More than one distribution per package means that one has overwritten another's files.
        if len(installed) == len(packages) and all(
            _has_provider(installed, providers) for providers in packages.values()
        ):
            return stack
    summary = ", ".join(f"{name} {version}" for name, version in installed.items()) or "none"
    uninstall = f"pip uninstall {' '.join(installed)} && " if installed else ""
    raise StackError(
        f"swin-det does not support the installed OpenMMLab packages (found: {summary}).\n"
        "It needs one distribution each of mmdet, mmengine and mmcv: mmdet 3.3, mmengine 0.10 and "
        "mmcv or mmcv-lite 2.0 to 2.1; or onedl-mmdetection and onedl-mmengine with an mmcv 2.\n"
        f"Default stack: {uninstall}pip install mmdet==3.3.0 mmengine==0.10.7 mmcv-lite==2.1.0"
    )


def _has_provider(installed: Mapping[str, str], providers: Mapping[str, str]) -> bool:
    return any(
        name in installed and SpecifierSet(versions).contains(installed[name], prereleases=True)
        for name, versions in providers.items()
    )


def check_requirements() -> None:
    """Raise `StackError` for each missing or outdated requirement outside OpenMMLab."""
    requirements = metadata.requires("swin-det") if get_installed_version("swin-det") else None
    unsatisfied = [
        shlex.quote(f"{requirement.name}{requirement.specifier}")
        for requirement in map(Requirement, requirements or ())
        if (not requirement.marker or requirement.marker.evaluate({"extra": ""}))
        and requirement.name not in _DISTRIBUTIONS
        and not _is_satisfied(requirement.name, requirement.specifier)
    ]
    if unsatisfied:
        raise StackError(
            f"swin-det lacks packages that it needs: pip install {' '.join(unsatisfied)}"
        )


def _is_satisfied(distribution: str, versions: SpecifierSet) -> bool:
    version = get_installed_version(distribution)
    return version is not None and versions.contains(version, prereleases=True)


@contextmanager
def translate_import_errors() -> Iterator[None]:
    """Turn an import failure that a broken install causes into a `StackError` with the fix."""
    try:
        yield
    except StackError:
        raise
    except AssertionError as error:
        if "is used but incompatible" in str(error):  # mmdet's own version check.
            detect_stack()
        raise
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] in ("mmdet", "mmengine", "mmcv"):
            detect_stack()
        check_requirements()
        raise
    except ImportError as error:
        if error.name in ("mmcv._ext", "_ext"):
            raise StackError(_describe_incompatible_extension(error)) from error
        if re.match(r"lib(GL|glib|gthread|xcb)\S*: cannot open shared object", str(error)):
            raise StackError(
                f"OpenCV, which MMDetection needs, is missing a system library ({error}).\n"
                "Debian, Ubuntu: apt-get install libgl1 libglib2.0-0\n"
                "Fedora, RHEL:   dnf install mesa-libGL glib2\n"
                "Without root:   pip uninstall opencv-python && pip install opencv-python-headless"
            ) from error
        raise


def _describe_incompatible_extension(error: ImportError) -> str:
    distributions = " ".join(name for name in get_installed_distributions() if "mmcv" in name)
    return (
        f"mmcv's compiled ops do not load with torch {get_installed_version('torch')}: they were "
        f"built for another PyTorch or CUDA ({error}).\nRebuild mmcv, or use swin-det's ops: "
        f"pip uninstall {distributions} && pip install mmcv-lite==2.1.0"
    )
