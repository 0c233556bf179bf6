"""The public fallback of each private torch API gives the same result."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from swin_det.ops import torch_private


def test_fallbacks_match_the_private_apis(monkeypatch):
    x, weight, bias = torch.randn(6, 8), torch.randn(4, 8), torch.randn(4)

    def compute_all():
        return (
            torch_private.onednn_linear(x, weight, bias),
            torch_private.view_untracked(x, (2, 3, -1)),
            torch_private.softmax_backward(x.sin(), x.softmax(-1)),
            torch_private.is_exporting(),
            torch_private.is_func_transform_active(),
        )

    expected, empty = compute_all(), SimpleNamespace()
    public_torch = SimpleNamespace(
        ops=SimpleNamespace(aten=empty, mkldnn=empty),
        compiler=SimpleNamespace(is_exporting=torch.compiler.is_exporting),
        reshape=torch.reshape,
        bfloat16=torch.bfloat16,
        _C=empty,
    )
    monkeypatch.setattr(torch_private, "torch", public_torch)
    assert_close(compute_all(), expected)
    assert not torch_private.onednn_supports_dtype(torch.bfloat16)


@pytest.mark.parametrize("name", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_type_of_hook_is_detected(name):
    module = torch.nn.Identity()
    with getattr(module, f"register_{name}_hook")(print):
        assert torch_private.has_hooks(module)
    assert not torch_private.has_hooks(module)
