"""Emulated 16-bit arithmetic gives what torch's own gives, on any CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from swin_det.openmmlab.models.layers import SwinConv2d
from swin_det.ops.cpu import half_precision
from swin_det.ops.linear import linear
from tests.models.helpers import BOTH_VERSIONS, build_narrow_model, make_images

both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@pytest.fixture(autouse=True)
def disable_kernels(monkeypatch):
    monkeypatch.setattr(half_precision, "onednn_supports_dtype", lambda dtype: False)
    torch.manual_seed(0)


@both_dtypes
def test_layers_match_torchs_autocast(dtype):
    x, conv = torch.randn(2, 6, 9, 7), SwinConv2d(6, 5, 3, padding=1)
    weight, bias = torch.randn(4, 7), torch.randn(4)
    with torch.autocast("cpu", dtype):
        assert_close(linear(x, weight, bias), F.linear(x, weight, bias))
        expected = F.conv2d(x, conv.weight, conv.bias, padding=1)
        assert_close(conv(x), expected, atol=4 * torch.finfo(dtype).eps, rtol=0)


@both_dtypes
@pytest.mark.parametrize("arch", BOTH_VERSIONS)
def test_a_step_multiplies_no_token_in_16_bits(arch, dtype):
    model, dtypes = build_narrow_model(arch).train(), set()

    class MatmulRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            # V2's position MLP, whose hidden layer has 512 channels, runs on a few rows only.
            is_matmul = function.__name__.partition(".")[0].endswith("mm")
            if is_matmul and all(512 not in x.shape for x in args[-2:]):
                dtypes.add(args[-1].dtype)
            return function(*args, **(kwargs or {}))

    with MatmulRecorder():
        with torch.autocast("cpu", dtype):
            maps = model(make_images(1, 3, 40, 52))
        maps[-1].float().square().mean().backward()
    assert maps[-1].dtype == dtype and dtypes == {torch.float32}
