import os
import socket
from pathlib import Path

import pytest
from hypothesis import settings

import swin_det  # noqa: F401  (mmdet.models needs it imported first)

# Zoo downloads go to a port that is bound and never listens, in subprocesses too.
_CLOSED_SOCKET = socket.socket()
_CLOSED_SOCKET.bind(("127.0.0.1", 0))
os.environ["SWIN_DET_MIRROR"] = f"http://127.0.0.1:{_CLOSED_SOCKET.getsockname()[1]}"
os.environ["no_proxy"] = ",".join(filter(None, [os.environ.get("no_proxy"), "127.0.0.1"]))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The directory that holds tiny_coco, fruits_nuts, coco_eval and coco_exports."""
    if "SWIN_DET_TEST_DATA" not in os.environ:
        pytest.skip("SWIN_DET_TEST_DATA is not set")
    return Path(os.environ["SWIN_DET_TEST_DATA"]).resolve()
