"""Import hooks, and the messages for environments that cannot work."""

import importlib
import pkgutil
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES, SourceFileLoader

import pytest

from swin_det.openmmlab.compat import versions
from swin_det.openmmlab.compat.import_hooks import call_after_import
from swin_det.openmmlab.compat.versions import StackError, identify_stack

DEFAULT = {"mmdet": "3.3.0", "mmengine": "0.10.7", "mmcv-lite": "2.1.0"}
ONEDL = {"onedl-mmdetection": "3.5.1", "onedl-mmengine": "0.10.12"}


@pytest.mark.parametrize(
    ("installed", "stack"),
    [
        (DEFAULT, "OpenMMLab"),
        ({"mmdet": "3.3.0", "mmengine": "0.10.4", "mmcv": "2.1.0"}, "OpenMMLab"),
        ({**ONEDL, "mmcv-lite": "2.1.0"}, "OneDL"),
        ({**ONEDL, "onedl-mmcv": "2.3.2.post2"}, "OneDL"),
    ],
)
def test_supported_stacks(installed, stack):
    assert identify_stack(installed) == stack


@pytest.mark.parametrize(
    "installed",
    [
        {},
        {**DEFAULT, "mmcv-lite": "2.2.0"},
        {**DEFAULT, "mmcv": "2.1.0"},
        {**DEFAULT, **ONEDL},
        {"mmdet": "2.28.2", "mmcv-full": "1.7.2"},
    ],
)
def test_unsupported_stack_error_lists_versions_and_fix(installed):
    with pytest.raises(StackError, match=r"pip install mmdet==3\.3\.0") as raised:
        identify_stack(installed)
    assert all(f"{name} {version}" in str(raised.value) for name, version in installed.items())


def test_mmdet_version_assertion_reports_stack(monkeypatch):
    monkeypatch.setattr(
        versions, "get_installed_distributions", lambda: {**DEFAULT, "mmcv": "2.2.0"}
    )
    with pytest.raises(StackError, match=r"mmcv 2\.2\.0"), versions.translate_import_errors():
        raise AssertionError("MMCV==2.2.0 is used but incompatible.")


def test_old_torch_error(monkeypatch):
    monkeypatch.setattr(versions, "get_installed_version", {**DEFAULT, "torch": "2.1.2+cu118"}.get)
    with pytest.raises(StackError, match=r"needs torch>=2\.11.* has 2\.1\.2"):
        versions.detect_stack()


def test_missing_openmmlab_package_is_explained_and_other_modules_are_not(monkeypatch):
    monkeypatch.setattr(versions, "get_installed_distributions", dict)
    with pytest.raises(StackError, match="found: none"), versions.translate_import_errors():
        raise ModuleNotFoundError(name="mmdet.registry")
    with pytest.raises(ModuleNotFoundError), versions.translate_import_errors():
        raise ModuleNotFoundError(name="onnx")


def test_missing_requirements_are_listed(monkeypatch):
    required = ["mmcv-lite==2.1.0", "timm>=1.0.15", "hotcoco", "rich", 'onnx; extra == "onnx"']
    installed = {"swin-det": "0.1.0", "timm": "0.9.2", "rich": "14.0"}
    monkeypatch.setattr(versions.metadata, "requires", lambda name: required)
    monkeypatch.setattr(versions, "get_installed_version", installed.get)
    hint = r"pip install 'timm>=1\.0\.15' hotcoco$"
    with pytest.raises(StackError, match=hint), versions.translate_import_errors():
        raise ModuleNotFoundError(name="hotcoco")


def test_call_after_import_before_and_after_the_import(tmp_path, monkeypatch):
    (tmp_path / "watched.py").write_text("calls = []\ndef note(): calls.append(len(calls))\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    call_after_import("watched", "watched:note")
    call_after_import("watched", "watched:note")
    assert "watched" not in sys.modules
    assert importlib.import_module("watched").calls == [0, 1]
    assert type(sys.modules["watched"].__loader__) is SourceFileLoader
    call_after_import("watched", "watched:note")
    assert sys.modules.pop("watched").calls == [0, 1, 2]


def run_with_path(directory, statement):
    code = f"import sys; sys.path.insert(0, {str(directory)!r}); import swin_det\n"
    code += f"with swin_det.translate_import_errors(): {statement}"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_opencv_without_its_system_libraries_names_the_packages(tmp_path):
    failure = "libGL.so.1: cannot open shared object file: No such file or directory"
    (tmp_path / "cv2.py").write_text(f"raise ImportError({failure!r})")
    assert "apt-get install libgl1 libglib2.0-0" in run_with_path(tmp_path, "import cv2").stderr


def test_compiled_ops_that_do_not_load_are_explained(tmp_path):
    (tmp_path / "mmcv").mkdir()
    (tmp_path / "mmcv" / "__init__.py").touch()
    (tmp_path / "mmcv" / "ops.py").write_text("import mmcv._ext")
    (tmp_path / "mmcv" / f"_ext{EXTENSION_SUFFIXES[0]}").write_text("not a library")
    assert "built for another PyTorch" in run_with_path(tmp_path, "import mmcv.ops").stderr


def test_compiled_extension_takes_precedence(tmp_path):
    (tmp_path / "mmcv").mkdir()
    (tmp_path / "mmcv" / "__init__.py").touch()
    (tmp_path / "mmcv" / "_ext.py").write_text("nms = 'theirs'")
    code = "from swin_det.openmmlab.compat.extension import is_stub_in_use; import mmcv._ext; "
    result = run_with_path(tmp_path, code + "print(mmcv._ext.nms, is_stub_in_use())")
    assert result.stdout == "theirs False\n"


def test_extension_checks_do_not_need_pkgutil_find_loader(monkeypatch):
    from mmcv.utils.ext_loader import check_ops_exist
    from mmengine.utils.dl_utils import mmcv_full_available

    monkeypatch.delattr(pkgutil, "find_loader", raising=False)  # As in Python 3.14.
    assert check_ops_exist() and mmcv_full_available()
