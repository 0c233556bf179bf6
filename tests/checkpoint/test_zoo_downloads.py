"""Zoo names: the cache, hash checks and name resolution, against a local server."""

import multiprocessing
import shutil
import sys
from pathlib import Path

import pytest
import torch

from swin_det.checkpoint import find_checkpoint, get_zoo_detector, read_checkpoint
from swin_det.checkpoint.downloads import download_detector, get_cache_directory
from swin_det.errors import CheckpointError

CORRUPTIONS = {
    "truncated": lambda content: content[: len(content) // 2],
    "altered": lambda content: content[:-1] + bytes([content[-1] ^ 1]),
}


@pytest.fixture
def detector(publish_as_coco, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return publish_as_coco({"state_dict": {"a.weight": torch.arange(1e5)}})


def test_cached_name_works_offline(server, detector, disconnect_mirror):
    path = find_checkpoint("coco")
    assert path.read_bytes() == (server.root / detector.file_name).read_bytes()
    disconnect_mirror()
    assert find_checkpoint(detector.name) == path
    assert get_zoo_detector(read_checkpoint("coco")) == detector
    assert len(server.requests) == 1


def test_offline_error_names_the_path_to_save_at(server, detector, disconnect_mirror):
    disconnect_mirror()
    with pytest.raises(CheckpointError, match=detector.url) as error:
        find_checkpoint("coco")
    path = Path(str(error.value).rpartition("save it as ")[2])
    shutil.copy(server.root / detector.file_name, path)
    assert find_checkpoint("coco") == path


def test_progress_is_shown_on_a_terminal(detector, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    find_checkpoint("coco")
    assert "Downloading: 100%" in capsys.readouterr().err


def test_unresponsive_host_times_out(detector, disconnect_mirror):
    disconnect_mirror(is_listening=True)
    with pytest.raises(CheckpointError, match=r"no response within 0\.05 seconds"):
        download_detector(detector, connect_timeout=0.05)


@pytest.mark.parametrize("corrupt", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_corrupt_cached_file_is_fetched_again(server, detector, corrupt):
    path = find_checkpoint("coco")
    expected = path.read_bytes()
    path.write_bytes(corrupt(expected))
    assert find_checkpoint("coco").read_bytes() == expected
    assert len(server.requests) == 2


@pytest.mark.parametrize("corrupt", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_corrupt_download_is_fetched_again_and_never_cached(server, detector, corrupt):
    corrupt_responses = [True, True, True, False]

    def send_body(handler, source, destination):
        content = source.read()
        destination.write(corrupt(content) if corrupt_responses.pop(0) else content)

    server.handler_class.copyfile = send_body
    with pytest.raises(CheckpointError, match="truncated or altered"):
        find_checkpoint("coco")
    assert [path for path in get_cache_directory().iterdir() if path.suffix != ".lock"] == []
    assert find_checkpoint("coco").read_bytes() == (server.root / detector.file_name).read_bytes()
    assert len(server.requests) == 4


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_concurrent_processes_download_once(server, detector):
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=find_checkpoint, args=("coco",)) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    assert server.requests == [f"/{detector.file_name}"]


def test_only_a_local_checkpoint_shadows_a_name(detector):
    Path("coco/annotations").mkdir(parents=True)
    assert find_checkpoint("coco").name == detector.file_name
    Path("coco/epoch_1.pth").touch()
    assert find_checkpoint("coco") == Path("coco/epoch_1.pth")


def test_misspelled_name_gets_a_suggestion(detector):
    with pytest.raises(CheckpointError, match="Did you mean 'coco-swin-s-3x'"):
        find_checkpoint("coco_swin_s_3x")
