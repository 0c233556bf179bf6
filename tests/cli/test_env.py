from importlib.metadata import version

from swin_det.cli import main
from swin_det.openmmlab.compat import versions


def test_reports_versions_ops_devices_and_attention(capsys):
    assert main(["env"]) == 0
    report = {line[:19].strip(): line[19:] for line in capsys.readouterr().out.splitlines()}
    assert report["torch"] == version("torch")
    assert report["stack"] in versions.STACKS
    ops = report["mmcv ops"]
    assert "compiled" in ops or ("nms, " in ops and "roi_align, " in ops and "backward" not in ops)
    assert report["devices"].startswith("cpu")
    assert report["attention"] == "cpu: numba"


def test_still_reports_on_an_unsupported_stack(capsys, monkeypatch):
    monkeypatch.setattr(versions, "get_installed_distributions", lambda: {"mmdet": "2.28.2"})
    assert main(["env"]) == 1
    report = capsys.readouterr().out
    assert "found: mmdet 2.28.2" in report
    assert "cpu: numba" in report
