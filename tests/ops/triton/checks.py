"""What the kernels must do on any device. Each check takes the device first."""

import collections
import contextlib
import re
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from swin_det.models import SwinBackbone
from swin_det.ops.attention import get_unsupported_reason
from swin_det.ops.portable_attention import KERNEL_HEAD_DIM as HEAD_DIM
from swin_det.ops.triton.attention import fused_window_attention
from tests import reference
from tests.ops.triton.interpreter import run_only_last_window

NEEDS_GPU = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

# Of the error's norm over the norm of the float64 result.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}
RESULTS = ("out", "q", "k", "v", "qkv_bias", "bias_table", "logit_scale")
SCALE = HEAD_DIM**-0.5


class Case(NamedTuple):
    window: int
    shift: int
    height: int
    width: int
    batch: int = 1
    heads: int = 1

    def __str__(self):
        return "w{}-s{}-{}x{}-n{}-h{}".format(*self)


CASES = [
    Case(window=7, shift=0, height=7, width=14),
    Case(window=7, shift=3, height=14, width=14),
    Case(window=7, shift=3, height=9, width=7),
    Case(window=7, shift=0, height=7, width=9),
    Case(window=7, shift=3, height=2, width=5, batch=2),
    Case(window=8, shift=4, height=8, width=13),
    Case(window=8, shift=0, height=3, width=1, heads=2),
    Case(window=12, shift=6, height=10, width=11),
    Case(window=4, shift=2, height=9, width=6, batch=2, heads=2),
]
LARGE_CASES = [
    Case(window=12, shift=6, height=13, width=24, heads=2),
    Case(window=16, shift=8, height=17, width=14),
    Case(window=16, shift=0, height=16, width=16),
    Case(window=24, shift=12, height=20, width=23),
    Case(window=32, shift=16, height=31, width=3),
]
SMALL = Case(window=7, shift=3, height=5, width=6)


@contextlib.contextmanager
def float32_matmul_precision(level):
    """Set as users set it, and put back in the form that torch starts with."""
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    before = [backend.fp32_precision for backend in backends]
    torch.set_float32_matmul_precision(level)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
        for backend, setting in zip(backends, before, strict=True):
            backend.fp32_precision = setting


def make_inputs(case, version, dtype, device):
    """The op's four tensors and the gradient of its output."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator)

    size, channels = (case.batch, case.height, case.width), case.heads * HEAD_DIM
    qkv_bias = random(3, channels).to(dtype).float()
    logit_scale = None
    if version == 2:
        qkv_bias[1] = 0
        logit_scale = (2 + random(case.heads) / 2).exp().to(device)
    return [
        random(*size, 3 * channels).to(device, dtype),
        qkv_bias.flatten().to(device),
        random((2 * case.window - 1) ** 2, case.heads).to(device),
        logit_scale,
        random(*size, channels).to(device, dtype),
    ]


def differentiate(attention, case, inputs):
    """The output and every gradient, by the names in RESULTS."""
    *tensors, grad_output = inputs
    tensors = [x if x is None else x.detach().requires_grad_() for x in tensors]
    out = attention(*tensors, SCALE, case.window, case.shift)
    leaves = [x for x in tensors if x is not None]
    qkv_grad, *others = torch.autograd.grad(out, leaves, grad_output, materialize_grads=True)
    return dict(zip(RESULTS, (out.detach(), *qkv_grad.chunk(3, -1), *others), strict=False))


def compute_reference(case, inputs):
    float64_inputs = [x if x is None else x.cpu().double() for x in inputs]
    expected = differentiate(reference.window_attention, case, float64_inputs)
    if "logit_scale" in expected:
        expected["qkv_bias"].view(3, -1)[1] = 0  # the zero key: F.normalize would divide by eps
    return expected


def get_relative_errors(actual, expected):
    errors = {
        name: reference.relative_error(actual[name].cpu(), x.cpu()) for name, x in expected.items()
    }
    if "logit_scale" in expected:
        # Its gradient is Σ cosine · logit gradient, which may cancel to nearly nothing. The bias
        # table's tells how large the terms are, and so how large their rounding is.
        own, terms = (expected[name].norm().item() for name in ("logit_scale", "bias_table"))
        errors["logit_scale"] *= min(1, own / terms)
    return errors


def assert_close(actual, expected, tolerance, baseline=None):
    """Twice the errors of `baseline`, another set of results, are allowed on top."""
    errors = get_relative_errors(actual, expected)
    allowed = get_relative_errors(baseline or expected, expected)
    assert all(errors[name] <= tolerance + 2 * allowed[name] for name in errors), errors


def assert_matches_reference(case, inputs, tolerance):
    actual = differentiate(fused_window_attention, case, inputs)
    assert actual["out"].dtype == inputs[0].dtype
    assert_close(actual, compute_reference(case, inputs), tolerance)


def matches_reference(device, case, version, dtype):
    assert_matches_reference(case, make_inputs(case, version, dtype, device), TOLERANCES[dtype])


def mask_is_finite(device, case, dtype):
    """A bias of 100 at the longest offset cancels a mask of −100, and would not cancel −inf."""
    inputs = make_inputs(case, 1, dtype, device)
    inputs[2][0] = 100
    assert_matches_reference(case, inputs, TOLERANCES[dtype])


def sharpest_cosine(device, case, dtype):
    """V2's largest scale, on vectors whose squared norms overflow float16."""
    inputs = make_inputs(case, 2, dtype, device)
    inputs[0] *= 256
    inputs[3].fill_(100)
    assert_matches_reference(case, inputs, TOLERANCES[dtype])


def zero_vectors_get_no_gradient(device, case, dtype):
    inputs = make_inputs(case, 2, dtype, device)
    inputs[0][:, 0] = 0
    expected = compute_reference(case, inputs)
    expected["q"][:, 0] = expected["k"][:, 0] = 0
    assert_close(differentiate(fused_window_attention, case, inputs), expected, TOLERANCES[dtype])


def norms_are_clamped(device, case):
    inputs = make_inputs(case, 2, torch.float32, device)
    inputs[0][:, 0] *= 1e-13
    assert_matches_reference(case, inputs, TOLERANCES[torch.float32])


def layout_does_not_matter(device, case, dtype):
    """Strided and misaligned inputs give the same bits, as does any second run."""
    inputs = make_inputs(case, 2, dtype, device)
    expected = differentiate(fused_window_attention, case, inputs)
    strided = [torch.stack([x, x], -1)[..., 0] for x in inputs]
    misaligned = [torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x) for x in inputs]
    for moved in (strided, misaligned):
        assert_close(differentiate(fused_window_attention, case, moved), expected, 0)


def grouping_does_not_matter(device, case, dtype):
    """One program for all windows, and one for each."""
    for count in (0, 1000):
        with mock.patch("swin_det.ops.triton.attention.count_multiprocessors", return_value=count):
            matches_reference(device, case, 2, dtype)


def runs_in_deterministic_mode(device, case, dtype):
    """That mode also fills new tensors with NaN, which shows a value that no program wrote."""
    torch.use_deterministic_algorithms(True)
    try:
        matches_reference(device, case, 2, dtype)
    finally:
        torch.use_deterministic_algorithms(False)


def takes_an_empty_batch(device, case, dtype):
    inputs = make_inputs(case._replace(batch=0), 2, dtype, device)
    results = differentiate(fused_window_attention, case, inputs)
    assert results["out"].shape == inputs[-1].shape
    assert not any(x.any() for x in results.values())


def passes_opcheck(device, case, version, dtype):
    *tensors, _ = make_inputs(case, version, dtype, device)
    tensors = [x if x is None else x.requires_grad_() for x in tensors]
    arguments = (*tensors, 0.25, case.window, case.shift, False)
    torch.library.opcheck(torch.ops.swin_det.window_attention.default, arguments)


def compiles_once_for_all_sizes(device, case, dtype):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(fused_window_attention, backend=backend, fullgraph=True, dynamic=True)
    for stance, growth in (("default", 0), ("fail_on_recompile", 1)):
        sized = case._replace(height=case.height + growth, width=case.width + growth)
        inputs = make_inputs(sized, 2, dtype, device)
        with torch.compiler.set_stance(stance):
            actual = differentiate(compiled, sized, inputs)
        assert_close(actual, compute_reference(sized, inputs), TOLERANCES[dtype])


def reaches_beyond_32_bit_offsets(device):
    """The last window of a map of over 2³¹ values. Untouched CPU pages take no memory."""
    case = Case(window=8, shift=0, height=8, width=8)
    inputs = make_inputs(case, 1, torch.float16, device)
    qkv = torch.empty(2**31 // inputs[0].numel() + 2, 8, 8, 96, dtype=torch.float16, device=device)
    qkv[-1] = inputs[0][0]
    with run_only_last_window() if device == "cpu" else contextlib.nullcontext():
        out = fused_window_attention(qkv, *inputs[1:4], SCALE, 8, 0)
    expected = {"out": compute_reference(case, inputs)["out"]}
    assert_close({"out": out[-1:]}, expected, TOLERANCES[torch.float16])


def find_unsupported_reason(device, *case):
    return get_unsupported_reason(torch.device(device), *case)


def make_backbone(device, arch, path, options):
    model = SwinBackbone(arch, attention=path, **{"drop_path_rate": 0.0, **options})
    return reference.randomize_parameters(model).to(device)


def compute_backbone_results(device, arch, path, dtype, size, options):
    """The features, and the gradients of each group of parameter. Autocast unless in float32."""
    model = make_backbone(device, arch, path, options)
    images = torch.randn(size, generator=torch.Generator().manual_seed(0)).to(device)
    torch.manual_seed(0)
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        assert model.attention_path(device) == path
        features = torch.cat([level.float().flatten() for level in model(images)])
    features.backward(torch.arange(len(features), device=device).sin())
    groups = collections.defaultdict(list, features=[features.detach()])
    for name, parameter in model.named_parameters():
        groups[re.sub(r"(stages|blocks)\.\d+\.", "", name)].append(parameter.grad.flatten())
    return {group: torch.cat(values).cpu() for group, values in groups.items()}


def backbone_matches_portable(device, arch, dtype, size, options, float32_tolerance=1e-4):
    """Under autocast, rounding grows with depth, so the portable path's own sets the limit."""
    actual = compute_backbone_results(device, arch, "triton", dtype, size, options)
    expected = compute_backbone_results(device, arch, "portable", torch.float32, size, options)
    if dtype == torch.float32:
        assert_close(actual, expected, float32_tolerance)
    else:
        rounded = compute_backbone_results(device, arch, "portable", dtype, size, options)
        assert_close(actual, expected, 2 * TOLERANCES[dtype], baseline=rounded)


def modified_backbone_matches_portable(device, arch, options, dtype, hooked_block):
    """A model cast to `dtype`, with a hook that makes one block run its own `forward`."""
    results = []
    for path, model_dtype in (("triton", dtype), ("portable", torch.float32)):
        model = make_backbone(device, arch, path, options).to(model_dtype)
        model.get_submodule(hooked_block).attn.register_forward_hook(lambda *call: call[-1] / 2)
        images = torch.randn(2, 3, 13, 10, generator=torch.Generator().manual_seed(0))
        torch.manual_seed(0)
        features = torch.cat([x.flatten() for x in model(images.to(device, model_dtype))])
        features.backward(torch.arange(len(features), device=device).sin().to(model_dtype))
        grads = torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
        results.append({"features": features.detach(), "gradients": grads})
    assert_close(*results, 10 * TOLERANCES[dtype])


def backbone_compiles_whole(device, options):
    torch.compiler.reset()
    model = make_backbone(device, "swinv2_t", "triton", options)
    images = torch.randn(1, 3, 20, 12, device=device)
    graphs = []

    def record(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return graph

    actual = torch.compile(model, backend=record, fullgraph=True)(images)
    assert "swin_det.window_attention" in graphs[0]
    torch.testing.assert_close(actual, model(images), rtol=1e-4, atol=1e-4)


def dropout_falls_back(device, options):
    model = make_backbone(device, "swin_t", "triton", {**options, "attn_drop_rate": 0.5})
    images = torch.randn(1, 3, 16, 16, device=device)
    assert model.attention_path(device) == "portable"
    assert not torch.equal(model(images)[0], model(images)[0])
    assert model.eval().attention_path(device) == "triton"
