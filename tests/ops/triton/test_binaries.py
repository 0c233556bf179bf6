"""The code that Triton and ptxas make of the kernels. No GPU is needed."""

import functools
import re

import pytest
import torch

from swin_det.ops import fused
from tests.ops.triton.binaries import build_attention, compile_launches, get_resource_usage
from tests.ops.triton.checks import float32_matmul_precision
from tests.ops.triton.fused_checks import NORM_VARIANTS

# The most shared memory that one block may ask for.
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
LATER_SHARED_BYTES = {89: 99 * 1024, 100: 227 * 1024, 120: 99 * 1024}
# The qkv bias's accumulators spill a few registers, and save a pass over the qkv gradient.
MAX_SPILLED_BYTES = {"single_tile_backward": 128, "tiled_backward_bias": 8}
PRECISIONS = {
    "float16": (torch.float16, "highest"),
    "bfloat16": (torch.bfloat16, "highest"),
    "float32": (torch.float32, "highest"),
    "tf32": (torch.float32, "high"),
}

versions = pytest.mark.parametrize("version", [1, 2], ids="V{}".format)


@pytest.fixture(autouse=True)
def no_line_info(monkeypatch):
    """Notes for debuggers only slow the build."""
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")


@pytest.fixture(params=PRECISIONS)
def precision(request):
    with float32_matmul_precision(PRECISIONS[request.param][1]):
        yield request.param


@functools.cache
def read_binary(kernel):
    """Many windows share a binary, which is read only once."""
    opcodes = set(re.findall(r"\b[a-z]+(?:\.[\w:]+)+", kernel.asm["ptx"]))
    return "\n".join(sorted(opcodes)), get_resource_usage(kernel)


@versions
@pytest.mark.parametrize("window", [7, 8, 12, 16, 24], ids="w{}".format)
@pytest.mark.parametrize("capability", SHARED_BYTES, ids="sm_{}".format)
def test_every_variant_fits_the_gpu(capability, window, version, precision):
    *kernels, table_kernel = build_attention(capability, PRECISIONS[precision][0], version, window)
    operands = {"float16": {"f16"}, "bfloat16": {"bf16"}, "float32": set(), "tf32": {"tf32"}}
    assert len(kernels) >= 2 and table_kernel.name == "bias_table_backward"
    for kernel in kernels:
        opcodes, usage = read_binary(kernel)
        assert kernel.metadata.shared <= SHARED_BYTES[capability], kernel.name
        tensor_core_types = re.findall(r"mma(?:_async)?\.sync\S*?\.f32\.(\w+)", opcodes)
        assert set(tensor_core_types) == operands[precision], kernel.name
        assert not re.search(r"\b(atom|red)\.", opcodes), kernel.name
        assert re.search(r"cp\.async\.cg|ld\.global\.v4\.b32", opcodes), (
            f"{kernel.name}: no vectors"
        )
        assert not re.search(r"(ld|st)\.global\S*\.b16", opcodes), f"{kernel.name}: single halves"
        if window <= 8:
            assert usage["LOCAL"] == 0, (kernel.name, usage)
            assert usage["STACK"] <= MAX_SPILLED_BYTES.get(kernel.name, 0), (kernel.name, usage)


@pytest.mark.parametrize("window", [7, 12])
def test_one_binary_serves_every_size(window):
    """Triton would otherwise specialize on each integer that is 1 or a multiple of 16."""
    first = build_attention(80, torch.float16, 1, window)
    for size, heads, shift in [((1, 1, 1), 1, 1), ((16, 32, 16), 16, 0), ((3, 7, 14), 6, 3)]:
        again = build_attention(80, torch.float16, 1, window, size=size, heads=heads, shift=shift)
        assert [kernel.hash for kernel in again] == [kernel.hash for kernel in first]


@pytest.mark.slow
@pytest.mark.parametrize("window", [7, 12], ids="w{}".format)
@pytest.mark.parametrize("capability", LATER_SHARED_BYTES, ids="sm_{}".format)
def test_compiles_for_later_gpus(capability, window):
    for kernel in build_attention(capability, torch.bfloat16, 2, window):
        assert kernel.metadata.shared <= LATER_SHARED_BYTES[capability], kernel.name


@pytest.mark.parametrize(
    ("capability", "channels"),
    [(90, 96), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(80, 768), (120, 192)])],
)
def test_fused_kernels_use_vector_accesses_and_spill_nothing(capability, channels):
    device, dtype = torch.device("cpu"), torch.bfloat16
    with compile_launches(capability) as kernels:
        list(fused.check_bias_gelu_linear(device, dtype))
        for check, flags in NORM_VARIANTS:
            list(check(device, dtype, torch.float32, dtype, channels, *flags))
    assert len(kernels) == 2 + 2 * len(NORM_VARIANTS)
    for kernel in kernels:
        opcodes, usage = read_binary(kernel)
        assert not re.search(r"(ld|st)\.global\S*\.b16|\b(atom|red)\.", opcodes), kernel.name
        assert usage["STACK"] == usage["LOCAL"] == 0, (kernel.name, usage)


def test_fused_kernels_do_not_specialize_on_sizes():
    from swin_det.ops.triton import functions

    norm, weight = torch.nn.LayerNorm(384), torch.empty(32, 384)
    with compile_launches(90) as kernels:
        for size in [(3, 5, 7), (1, 1, 1), (16, 32, 16)]:
            functions.merge_norm_linear(torch.empty(*size, 96), norm, weight, torch.bfloat16)
            hidden = torch.empty(*size, 384, dtype=torch.bfloat16)
            functions.bias_gelu_linear(hidden, norm.bias, weight)
    assert len({kernel.hash for kernel in kernels}) == 2
