import pytest
import torch
from mmengine.registry import DefaultScope

from swin_det.ops.cpu import winograd as convolution


@pytest.fixture(autouse=True, scope="module")
def mmdet_scope():
    with DefaultScope.overwrite_default_scope("mmdet"):
        yield


@pytest.fixture(autouse=True)
def use_winograd_for_narrow_models(monkeypatch):
    monkeypatch.setattr(convolution, "_MIN_CHANNELS", 1)
    monkeypatch.setattr(convolution, "_MIN_TILES", 1)


@pytest.fixture(autouse=True)
def disable_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
