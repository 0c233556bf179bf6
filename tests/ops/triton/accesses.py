"""Checks the interpreter's loads and stores, as compute-sanitizer does on a GPU."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch

from swin_det.ops.triton.attention import fused_window_attention
from tests.ops.triton.checks import differentiate, make_inputs

IN_PLACE_KERNELS = {"bias_gelu_backward"}


@contextmanager
def check_memory_accesses():
    """Assert that every access is in a tensor of its launch, and no address is written twice."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.interpreter import interpreter_builder as builder

    run, checked = InterpretedFunction.run, []

    def spy_on(name):
        return mock.patch.object(builder, name, wraps=getattr(builder, name))

    def run_checked(kernel, *arguments, **options):
        with spy_on("create_masked_load") as load, spy_on("create_masked_store") as store:
            run(kernel, *arguments, **options)
        read = np.concatenate([_get_addresses(*call.args[:2]) for call in load.mock_calls])
        written = np.concatenate([_get_addresses(*call.args[:3:2]) for call in store.mock_calls])
        tensors, name = [x for x in arguments if torch.is_tensor(x)], kernel.__name__
        touched = np.concatenate([read, written])
        within = [(touched >= x.data_ptr()) & (touched < x.data_ptr() + x.nbytes) for x in tensors]
        assert np.any(within, 0).all(), name
        assert len(np.unique(written)) == len(written), name
        assert name in IN_PLACE_KERNELS or not np.isin(written, read).any(), name
        checked.append(kernel)

    with mock.patch.object(InterpretedFunction, "run", run_checked):
        yield
    assert len(checked) >= 2


def stays_in_bounds_and_writes_once(device, case, version, dtype):
    with check_memory_accesses():
        differentiate(fused_window_attention, case, make_inputs(case, version, dtype, device))


def _get_addresses(pointers, mask):
    return pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
