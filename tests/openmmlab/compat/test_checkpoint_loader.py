"""Checkpoints that mmengine opens by itself, as under mmdet's launcher and `init_detector`."""

import functools
import http.server
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.logging import HistoryBuffer, MessageHub
from mmengine.runner import CheckpointLoader

from swin_det.errors import CheckpointError


class CreatesMarkerFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture(params=["file", "url"])
def checkpoint_source(request, tmp_path, monkeypatch):
    """How a user would name `tmp_path / "saved.pth"`."""
    if request.param == "file":
        yield str(tmp_path / "saved.pth")
        return
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/saved.pth"
        server.shutdown()


def test_stock_training_checkpoint_opens_and_its_counters_resume(tmp_path, checkpoint_source):
    hub = dict(
        log_scalars={"train/loss": HistoryBuffer([0.5], [1])},
        runtime_info={"iter": 7, "best_score": np.float64(0.25)},
        resumed_keys={"train/loss": True, "iter": True, "best_score": True},
    )
    torch.save(dict(state_dict={"w": torch.ones(2)}, message_hub=hub), tmp_path / "saved.pth")

    checkpoint = CheckpointLoader.load_checkpoint(checkpoint_source, "cpu")

    assert checkpoint["state_dict"]["w"].tolist() == [1, 1]
    resumed = MessageHub("resumed")
    resumed.load_state_dict(checkpoint["message_hub"])
    resumed.update_scalar("train/loss", 0.4)
    assert (resumed.get_info("iter"), resumed.get_info("best_score")) == (7, 0.25)


def test_code_in_a_checkpoint_is_refused_and_never_run(tmp_path, checkpoint_source):
    torch.save(dict(state_dict=CreatesMarkerFile(tmp_path / "mark")), tmp_path / "saved.pth")
    with pytest.raises(CheckpointError):
        CheckpointLoader.load_checkpoint(checkpoint_source, "cpu")
    assert not (tmp_path / "mark").exists()


def test_missing_file_is_not_taken_for_a_hub_repository():
    with pytest.raises(FileNotFoundError, match="work_dirs/latest"):
        CheckpointLoader.load_checkpoint("work_dirs/latest")
