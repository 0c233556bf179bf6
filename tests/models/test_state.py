"""Nothing that a call leaves behind may change a later one."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from swin_det.ops import linear, windows
from tests.models.helpers import (
    BOTH_VERSIONS,
    assert_results_close,
    build_narrow_model,
    compute_results,
    make_images,
)
from tests.reference import randomize_parameters

pytestmark = [
    pytest.mark.parametrize("arch", BOTH_VERSIONS),
    pytest.mark.usefixtures("force_chunking"),
]
IMAGES = make_images(2, 3, 50, 61)


def infer(model, images=IMAGES):
    with torch.inference_mode():
        return model(images)


def step(model, other):
    for parameter, target in zip(model.parameters(), other.parameters(), strict=True):
        parameter.grad = (parameter - target).detach()
    torch.optim.SGD(model.parameters(), lr=1).step()


def load_state(model, other):
    model.load_state_dict(other.state_dict())


def swap_through_data(model, other):
    for parameter, target in zip(model.parameters(), other.parameters(), strict=True):
        parameter.data.copy_(target.data)


@pytest.mark.parametrize("change", [step, load_state, swap_through_data])
def test_weights_changed_in_place_take_effect(arch, change):
    model, other = (
        build_narrow_model(arch).eval(),
        randomize_parameters(build_narrow_model(arch), seed=1).eval(),
    )
    infer(model)
    change(model, other)
    assert_close(infer(model), infer(other), atol=1e-3, rtol=0)


def test_copies_and_conversions_agree(arch):
    model = build_narrow_model(arch).eval()
    expected = infer(model)
    assert_close(infer(copy.deepcopy(model)), expected)
    assert_close(infer(pickle.loads(pickle.dumps(model))), expected)
    assert_close(infer(model.to(memory_format=torch.channels_last)), expected)
    doubled = infer(model.to(torch.float64), IMAGES.double())
    assert_close(doubled, expected, check_dtype=False, atol=1e-3, rtol=0)


def test_threads_share_a_model(arch):
    model = build_narrow_model(arch).eval()
    inputs = [make_images(1, 3, 30 + 9 * i, 90 - 7 * i) for i in range(6)] * 2
    with ThreadPoolExecutor(4) as pool:
        concurrent = list(pool.map(lambda images: infer(model, images), inputs))
    assert_close(concurrent, [infer(model, images) for images in inputs])


def test_training_follows_inference_mode(arch, every_path):
    model = build_narrow_model(arch)
    expected = compute_results(model, IMAGES)
    windows.clear_caches()
    infer(model)
    assert_results_close(compute_results(model, IMAGES), expected, 1e-6)


def test_inputs_and_earlier_outputs_are_left_alone(arch):
    model, images, outputs = build_narrow_model(arch).eval(), IMAGES.clone(), []
    for block in model.stages[0].blocks:
        block.register_forward_hook(lambda _, inputs, x: outputs.append((x, x.clone())))
    infer(model, images)
    assert torch.equal(images, IMAGES)
    assert [torch.equal(*both) for both in outputs] == [True, True]


def test_window_chunks_are_cached_within_a_bound(arch):
    model = build_narrow_model(arch, depths=(2,)).eval()
    for height in range(4, 200, 4):
        infer(model, torch.zeros(1, 3, height, 4))
    assert 0 < windows.get_window_chunks.cache_info().currsize <= 64


def test_new_image_sizes_soon_bring_no_new_matrix_shapes(arch, monkeypatch):
    model, shapes = build_narrow_model(arch, depths=(2, 2), num_heads=(1, 2)), set()

    def record_rows(x, *parameters):
        shapes.add(len(x))
        return torch_linear(x, *parameters)

    torch_linear = torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", record_rows)
    monkeypatch.setattr(linear, "onednn_is_faster", lambda: False)
    sizes = [(4 * rows, 4 * columns) for rows in range(8, 22) for columns in range(rows, 22)]
    for size in sizes:
        infer(model, torch.zeros(1, 3, *size))
    assert 0 < len(shapes) < len(sizes) / 2
