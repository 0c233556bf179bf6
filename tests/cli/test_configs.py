from mmengine.config import Config

from swin_det.cli import main
from swin_det.model_zoo import list_config_names
from swin_det.openmmlab.config.load import load_config


def test_lists_every_config_with_a_summary(capsys):
    assert main(["configs"]) == 0
    summaries = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert list(summaries) == list_config_names()
    assert summaries["mask_rcnn_swin_t.py"].startswith("Mask R-CNN on Swin-T")
    assert all(summary[0].isupper() for summary in summaries.values())


def test_prints_a_config_that_stands_alone(capsys):
    assert main(["configs", "cascade_mask_rcnn_swin_b_3x.py"]) == 0
    printed = Config.fromstring(capsys.readouterr().out, ".py")
    assert printed.to_dict() == load_config("cascade_mask_rcnn_swin_b_3x.py").to_dict()


def test_a_misspelt_name_gets_a_suggestion(capsys):
    assert main(["configs", "quikstart.py"]) == 1
    assert "Did you mean 'quickstart.py'?" in capsys.readouterr().err
