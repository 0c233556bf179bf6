"""Every unreadable file is refused by its cause, and no file's code is run."""

import argparse
import collections
import os
import pickle
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.utils.serialization
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from swin_det.checkpoint import read_checkpoint
from swin_det.errors import CheckpointError

WEIGHTS = {"layer.weight": torch.arange(600.0)}
WRITERS = {
    "zip": torch.save,
    "legacy": lambda content, path: torch.save(content, path, _use_new_zipfile_serialization=False),
    "safetensors": save_file,
}


class PickledCall:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
@pytest.mark.parametrize("writer", WRITERS)
def test_format_is_detected_by_content(writer, suffix, tmp_path):
    path = (tmp_path / "w").with_suffix(suffix)
    WRITERS[writer](WEIGHTS, path)
    torch.testing.assert_close(read_checkpoint(path), WEIGHTS)


@given(st.sampled_from(sorted(WRITERS)), st.floats(0.01, 0.999))
def test_truncated(tmp_path_factory, writer, fraction):
    path = tmp_path_factory.mktemp("cut") / "w.pth"
    WRITERS[writer](WEIGHTS, path)
    os.truncate(path, int(fraction * path.stat().st_size))
    with pytest.raises(CheckpointError, match="is truncated"):
        read_checkpoint(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\n<!DOCTYPE html><html>Sign in</html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        (b"model = dict()\n", "not a PyTorch or safetensors file"),
    ],
)
def test_files_that_are_not_weights(content, cause, tmp_path):
    (tmp_path / "w.pth").write_bytes(content)
    with pytest.raises(CheckpointError, match=cause):
        read_checkpoint(tmp_path / "w.pth")


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("bare", [False, True])
def test_code_is_never_run(protocol, bare, tmp_path):
    trace, path = tmp_path / "ran", tmp_path / "w.pth"
    content = {**WEIGHTS, "meta": PickledCall(os.mkdir, str(trace))}
    if bare:
        path.write_bytes(pickle.dumps(content["meta"], protocol))
    else:
        torch.save(content, path, pickle_protocol=protocol)
    with pytest.raises(CheckpointError, match=r"run(ning)? code"):
        read_checkpoint(path)
    assert not trace.exists()


def test_existing_allowlist_is_ignored_and_restored(tmp_path):
    torch.save({"meta": PickledCall(Path, "a"), "x": PickledCall(len, "abc")}, tmp_path / "w.pth")
    with torch.serialization.safe_globals([len, Path]):
        before = set(torch.serialization.get_safe_globals())
        with pytest.raises(CheckpointError, match="would run code"):
            read_checkpoint(tmp_path / "w.pth")
        assert set(torch.serialization.get_safe_globals()) == before


def test_getattr_is_inert(tmp_path):
    torch.save({"x": PickledCall(getattr, torch.ones(1), "shape"), "y": 1}, tmp_path / "w.pth")
    assert read_checkpoint(tmp_path / "w.pth") == {"y": 1}


def test_pickled_module_error_suggests_state_dict(tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "w.pth")
    with pytest.raises(CheckpointError, match=r"nn\.modules\.linear\.Linear.*state_dict"):
        read_checkpoint(tmp_path / "w.pth")


def test_training_script_objects_are_stubbed(tmp_path, monkeypatch):
    from mmengine import ConfigDict
    from mmengine.logging import HistoryBuffer

    node = type("CfgNode", (dict,), {"__module__": "yacs.config"})
    monkeypatch.setitem(sys.modules, "yacs", types.ModuleType("yacs"))
    monkeypatch.setitem(sys.modules, "yacs.config", types.SimpleNamespace(CfgNode=node))
    content = {
        "log_scalars": {"loss": HistoryBuffer([1.0], [1]), "unused": HistoryBuffer()},
        "args": argparse.Namespace(output=Path("out")),
        "config": node(size=224),
        "options": ConfigDict(a=dict(b=1)),
        "counts": collections.defaultdict(list, a=[1]),
        "best": np.float32(0.5),
        "classes": [np.array(["fig", "date"])],
    }
    torch.save(content, tmp_path / "w.pth")
    read = read_checkpoint(tmp_path / "w.pth")
    assert read.pop("classes")[0].tolist() == ["fig", "date"]
    assert read == {
        "log_scalars": {},
        "config": {"size": 224},
        "options": {"a": {"b": 1}},
        "counts": {"a": [1]},
        "best": 0.5,
    }


def test_cyclic_file_is_read(tmp_path):
    content = {}
    content["model"] = content
    torch.save(content, tmp_path / "w.pth")
    read = read_checkpoint(tmp_path / "w.pth")
    assert read["model"] is read


def test_newer_format_version_raises(tmp_path):
    torch.save({"meta": {"format_version": 2}}, tmp_path / "w.pth")
    with pytest.raises(CheckpointError, match="Upgrade"):
        read_checkpoint(tmp_path / "w.pth")


@pytest.mark.parametrize("checksums", [True, False])
def test_checksum_detects_corrupt_tensor(checksums, tmp_path):
    path = tmp_path / "w.pth"
    with torch.utils.serialization.config.patch({"save.compute_crc32": checksums}):
        torch.save(WEIGHTS, path)
    torch.testing.assert_close(read_checkpoint(path), WEIGHTS)
    if checksums:
        values = WEIGHTS["layer.weight"][100:104].numpy().tobytes()
        path.write_bytes(path.read_bytes().replace(values, bytes(len(values))))
        with pytest.raises(CheckpointError, match="corrupt"):
            read_checkpoint(path)
