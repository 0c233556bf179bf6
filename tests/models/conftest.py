from contextlib import nullcontext

import pytest

from swin_det.ops import linear
from swin_det.ops.cpu.policy import override_policy


@pytest.fixture
def force_chunking():
    """Run small feature maps like large ones: in many chunks, with recomputation."""
    with override_policy(
        chunk_numel=0,
        min_chunk_tokens=40,
        min_recompute_numel=0,
        min_convolution_rows=40,
        min_huge_page_bytes=4096,
    ):
        yield


@pytest.fixture(params=["small", "chunked", "chunked in oneDNN", "module forward"])
def every_path(request, monkeypatch):
    if "chunked" in request.param:
        request.getfixturevalue("force_chunking")
    monkeypatch.setattr(linear, "onednn_is_faster", lambda: "oneDNN" in request.param)
    with override_policy(enabled=False) if "module" in request.param else nullcontext():
        yield
