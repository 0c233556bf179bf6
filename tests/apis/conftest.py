import pytest

from tests.apis.helpers import save_run


@pytest.fixture(scope="session")
def work_dir(tmp_path_factory):
    """A narrow Mask R-CNN of three classes with random weights, as training would leave it."""
    return save_run(tmp_path_factory.mktemp("run"), "mask_rcnn_swin_t.py")


@pytest.fixture
def detector(work_dir):
    from swin_det import Detector

    return Detector(work_dir, device="cpu")
