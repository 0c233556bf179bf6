import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.export import Dim
from torch.testing import assert_close

from tests.models.helpers import (
    BOTH_VERSIONS,
    assert_results_close,
    build_narrow_model,
    compute_results,
    make_images,
)

TWO_STAGES = dict(depths=(2, 2), num_heads=(1, 2))
# Padded or not on either axis, odd and even, and from one window to many.
SIZES = [(130, 170), (224, 224), (33, 47), (56, 56), (64, 64), (57, 200), (9, 9), (300, 10)]
SIZES += [(112, 113), (99, 28)]


@pytest.mark.parametrize("arch", BOTH_VERSIONS)
def test_one_export_serves_every_size(arch):
    model = build_narrow_model(arch, **TWO_STAGES).eval()
    free = {2: Dim("height", min=9, max=8192), 3: Dim("width", min=9, max=8192)}
    program = torch.export.export(model, (make_images(1, 3, *SIZES[0]),), dynamic_shapes=(free,))
    exported = program.module()
    for size in SIZES:
        images = make_images(1, 3, *size)
        assert_close(exported(images), model(images), atol=1e-4, rtol=0)


def test_fake_tensors_never_reach_a_cache():
    model, images = (
        build_narrow_model(window_size=5, **TWO_STAGES).eval(),
        make_images(1, 3, 52, 44),
    )
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        model(mode.from_tensor(images))
    assert all(type(x) is torch.Tensor and x.isfinite().all() for x in model(images))


@pytest.mark.parametrize("arch", BOTH_VERSIONS)
def test_ten_sizes_take_at_most_two_compilations(arch):
    torch.compiler.reset()
    model, counter = (
        build_narrow_model(arch, **TWO_STAGES).eval(),
        CompileCounterWithBackend("aot_eager"),
    )
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    with torch.no_grad():
        for size in SIZES:
            images = make_images(1, 3, *size)
            assert_close(compiled(images), model(images), atol=1e-4, rtol=0)
    assert 1 <= counter.frame_count <= 2


def test_a_compiled_training_step_gives_the_same_gradients():
    torch.compiler.reset()
    model, images = (
        build_narrow_model("swinv2_t", **TWO_STAGES, drop_path_rate=0.3),
        make_images(2, 3, 45, 70),
    )
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.manual_seed(0)
    expected = compute_results(model, images)
    torch.manual_seed(0)
    assert_results_close(compute_results(model, images, compiled), expected)
