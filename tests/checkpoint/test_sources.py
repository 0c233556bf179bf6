"""Work dirs, URLs and the hub."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from swin_det.checkpoint import find_checkpoint, read_checkpoint
from swin_det.errors import CheckpointError


def make_directory(path, *names):
    path.mkdir()
    for name in names:
        (path / name).touch()
    return path


def test_best_checkpoint_takes_precedence_over_last(tmp_path):
    best = "best_coco_segm_mAP_epoch_4.pth"
    run = make_directory(tmp_path / "run", "epoch_9.pth", "epoch_10.pth", best)
    assert find_checkpoint(run).name == best
    assert find_checkpoint(run, "last").name == "epoch_10.pth"
    (run / best).unlink()
    assert find_checkpoint(str(run)).name == "epoch_10.pth"


def test_copied_work_dir_uses_its_own_files(tmp_path):
    run = make_directory(tmp_path / "run", "epoch_2.pth", "iter_7.pth")
    (run / "last_checkpoint").write_text(f"{run / 'epoch_2.pth'}\n")
    copy = shutil.copytree(run, tmp_path / "copy")
    assert find_checkpoint(copy, "last") == copy / "epoch_2.pth"


def test_missing_checkpoint_raises(tmp_path):
    with pytest.raises(CheckpointError, match="contains no last checkpoint"):
        find_checkpoint(make_directory(tmp_path / "run", "best_a_1.pth"), "last")
    with pytest.raises(CheckpointError, match="no such file"):
        read_checkpoint("weights/absent.pth")  # Not taken for a hub repository.


def test_concurrent_ranks_download_once(server):
    weights = {"a.weight": torch.arange(1e6)}
    torch.save(weights, server.root / "w.pth")
    with ThreadPoolExecutor(4) as ranks:
        for read in ranks.map(read_checkpoint, [f"{server.url}/w.pth"] * 4):
            torch.testing.assert_close(read, weights)
    assert server.requests == ["/w.pth"]


def test_cache_key_is_the_whole_url(server):
    for name in "ab":
        torch.save({"name": name}, make_directory(server.root / name) / "model.pth")
        assert read_checkpoint(f"{server.url}/{name}/model.pth") == {"name": name}


def test_invalid_download_is_not_cached(server):
    url = f"{server.url}/w.pth"
    with pytest.raises(CheckpointError, match=r"404.*pretrained=FILE.*pretrained=None"):
        read_checkpoint(url)
    (server.root / "w.pth").write_text("<html>Sign in to the guest network</html>")
    with pytest.raises(CheckpointError, match=f"{url} is an HTML"):
        read_checkpoint(url)
    torch.save({"epoch": 1}, server.root / "w.pth")
    assert read_checkpoint(url) == {"epoch": 1}


def test_offline_error_suggests_alternatives(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(CheckpointError, match=r"cannot be reached.*=FILE.*from scratch"):
        read_checkpoint("timm/swin_tiny_patch4_window7_224.ms_in1k")


def test_sharded_checkpoint_error(tmp_path):
    with pytest.raises(CheckpointError, match="shards"):
        read_checkpoint(make_directory(tmp_path / "saved", "model.safetensors.index.json"))


@pytest.mark.parametrize("name", ["ImageNet", "swin_tiny_patch4_window7_224.ms_in1k"])
def test_model_name_without_owner_error(name):
    with pytest.raises(CheckpointError, match="repository with its owner"):
        read_checkpoint(name)
