import pytest

from swin_det.errors import ConfigError
from swin_det.openmmlab.training.work_dir import get_default_work_dir, lock_work_dir
from swin_det.utils.files import write_atomically


@pytest.mark.parametrize(
    ("files", "new", "resumed"),
    [
        ([], "run", "run"),
        (["run/failed.log", "run-b/epoch_1.pth", "7/epoch_1.pth"], "run", "run"),
        (["run/epoch_1.pth"], "run-2", "run"),
        (["run-9/epoch_1.pth", "run-10/iter_5.pth"], "run-11", "run-10"),
        (["run/epoch_1.pth", "run-2/run.py"], "run-3", "run-2"),
    ],
)
def test_the_default_work_dir_is_new_unless_resuming(tmp_path, monkeypatch, files, new, resumed):
    monkeypatch.chdir(tmp_path)
    for name in files:
        path = tmp_path / "work_dirs" / name
        path.parent.mkdir(parents=True)
        path.touch()
    assert get_default_work_dir("run", resume=False) == tmp_path / "work_dirs" / new
    assert get_default_work_dir("run", resume=True) == tmp_path / "work_dirs" / resumed


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(OSError), write_atomically(path) as temporary_path:
        temporary_path.write_bytes(b"half")
        raise OSError
    assert [(actual, actual.read_bytes()) for actual in tmp_path.iterdir()] == [(path, b"old")]


@pytest.mark.parametrize("name", ["metrics.json", "report.html"])
def test_training_never_replaces_the_results_of_something_else(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    directory = tmp_path / "work_dirs" / "run"
    directory.mkdir(parents=True)
    (directory / name).touch()
    assert get_default_work_dir("run", resume=False).name == "run-2"
    with pytest.raises(ConfigError, match=name), lock_work_dir(directory, None):
        pass
