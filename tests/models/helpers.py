import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from swin_det import SwinBackbone
from tests.reference import randomize_parameters, relative_error

NARROW = dict(embed_dims=8, depths=(2, 2, 2, 2), num_heads=(1, 2, 2, 4))
BOTH_VERSIONS = ("swin_t", "swinv2_t")


def build_narrow_model(arch="swin_t", **options):
    return randomize_parameters(SwinBackbone(arch, **{**NARROW, "drop_path_rate": 0, **options}))


def make_images(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def compute_results(model, images, forward=None):
    """The features, and by name the gradients of a loss that weighs each value differently."""
    images = images.clone().requires_grad_()
    model.zero_grad()
    maps = (model if forward is None else forward)(images)
    sum((x * make_images(*x.shape).to(x)).sum() for x in maps).backward()
    results = {f"map {index}": x.detach() for index, x in enumerate(maps)} | {"images": images.grad}
    return results | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_results_close(actual, expected, tolerance=1e-4):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert actual[name].shape == value.shape, name
        assert relative_error(actual[name].cpu(), value.cpu()) < tolerance, name


class LiveBytesCounter(TorchDispatchMode):
    """Counts the bytes that ops allocated and that something still holds."""

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        output = op(*args, **(kwargs or {}))
        for x in tree_leaves(output):
            if isinstance(x, torch.Tensor):
                self.sizes[StorageWeakRef(x.untyped_storage())] = x.untyped_storage().nbytes()
        return output

    def count_live_bytes(self):
        return sum(size for storage, size in self.sizes.items() if not storage.expired())


def measure_saved_bytes(model, images, forward):
    with LiveBytesCounter() as counter:
        maps = forward(images)
    for excluded in (*model.parameters(), *maps, images):
        counter.sizes.pop(StorageWeakRef(excluded.untyped_storage()), None)
    return counter.count_live_bytes()
