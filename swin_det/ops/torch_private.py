"""The private torch APIs that the ops use, each with a public fallback."""

import ctypes
import functools
from collections.abc import Callable
from operator import attrgetter

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad

_get_hooks = attrgetter(
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
)


def is_exporting() -> bool:
    """Return whether `torch.export` is tracing.

    In torch 2.11, `torch.compiler.is_exporting()` is also true under `torch.compile`.
    """
    flag = getattr(torch.compiler, "_is_exporting_flag", None)
    return torch.compiler.is_exporting() if flag is None else flag


def is_func_transform_active() -> bool:
    """Return whether a `torch.func` transform, such as `vmap`, or forward-mode AD is running."""
    is_active = getattr(torch._C, "_are_functorch_transforms_active", None)
    has_tangents = getattr(forward_ad, "_current_level", -1) >= 0
    return has_tangents or (is_active is not None and is_active())


def are_operators_observed() -> bool:
    """Return whether a dispatch mode, such as a FLOP counter, is active. If unknown, assume so."""
    count_modes = getattr(torch._C, "_len_torch_dispatch_stack", None)
    return count_modes is None or count_modes() > 0


def has_hooks(module: nn.Module) -> bool:
    """Return whether `module` has forward or backward hooks. If torch does not tell, assume so."""
    try:
        return any(_get_hooks(module))
    except AttributeError:
        return True


def list_modules(root: nn.Module) -> list[nn.Module]:
    """Return `root` and its descendants, several times faster than `root.modules()`."""
    if not hasattr(root, "_modules"):
        return list(root.modules())
    modules = [root]
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
    return modules


def onednn_supports_dtype(dtype: torch.dtype) -> bool:
    """Return whether oneDNN has kernels for this CPU in `dtype`, bfloat16 or float16."""
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    is_supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", None)
    return is_supported is not None and is_supported()


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` without autograd in oneDNN, which no public function reaches."""
    operator = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
    if operator is None:
        return F.linear(x, weight, bias)
    bias = None if bias is None else bias.contiguous()
    return operator(x.contiguous(), weight, bias, "none", [], "")


@functools.cache
def get_openmp_launcher() -> Callable[..., None] | None:
    """Return `GOMP_parallel(function, argument, thread_count, 0)` of torch's OpenMP, if any."""
    launch = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if launch is not None:
        launch.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    return launch


def view_untracked(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return `x.view(shape)`, not marked as a view, for an `x` that nothing else refers to.

    Autograd copies the gradient of a view that is modified in place.
    """
    return getattr(torch.ops.aten, "_unsafe_view", torch.reshape)(x, shape)


def softmax_backward(grad_output: Tensor, output: Tensor) -> Tensor:
    """Return the input gradient of a softmax over the last axis."""
    operator = getattr(torch, "_softmax_backward_data", None)
    if operator is None:
        return output * (grad_output - (grad_output * output).sum(-1, keepdim=True))
    return operator(grad_output, output, -1, output.dtype)
