"""Each recipe option in docs/configs.md trains, and so does the large-scale jitter recipe."""

import re
from pathlib import Path

import pytest

import swin_det
from tests.openmmlab.training.helpers import NARROW_CONFIG, load_checkpoint, write_dataset

PAGE = (Path(__file__).parents[2] / "docs" / "configs.md").read_text(encoding="utf-8")
OPTIONS = re.search(r"## Recipe options.*?```python\n(.*?)```", PAGE, re.DOTALL)[1].split("\n\n")


@pytest.fixture(autouse=True)
def create_dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dataset(tmp_path / "data", train=4, val=1)


def train_one_epoch(config_text):
    Path("child.py").write_text(config_text, encoding="utf-8")
    options = dict(epochs=1, batch_size=4, image_size=64, seed=0, verbose=False)
    checkpoint = load_checkpoint(swin_det.train("child.py", "data", **options).checkpoint)
    assert checkpoint["meta"]["iter"] == 1
    assert all(value.isfinite().all() for value in checkpoint["state_dict"].values())
    return checkpoint["meta"]["config"]


@pytest.mark.slow
@pytest.mark.parametrize("option", OPTIONS, ids=lambda text: re.match(r"# ([\w -]+)", text)[1])
def test_documented_option_trains(option):
    Path("narrow.py").write_text(NARROW_CONFIG.replace("quickstart", "finetune"))
    Path("base.py").write_text('_base_ = "narrow.py"\nmodel = dict(backbone=dict(pretrained=None))')
    config = train_one_epoch(f'_base_ = "base.py"\n{option}')
    for type_name in re.findall(r'(?:type|constructor)="(\w+)"', option):
        assert f"'{type_name}'" in repr(config)


def test_large_scale_jitter_recipe_trains():
    config_text = NARROW_CONFIG.replace("quickstart", "mask_rcnn_swin_t_lsj_3x")
    config = train_one_epoch(config_text.replace("embed_dims=8", "pretrained=None, embed_dims=8"))
    dataset = config["train_dataloader"]["dataset"]
    assert dataset["pipeline"][0]["type"] == "CopyPaste"
    assert dataset["dataset"]["type"] == "SwinCocoDataset"
