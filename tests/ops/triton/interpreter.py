"""Ways to spend less time in Triton's interpreter."""

import contextlib
import dataclasses
from unittest import mock

import torch


def prepare_interpreter():
    """Skip its two greatest costs, neither of which changes a result.

    It patches triton.language again at every call of a helper, and it works out overflow checks
    that only debug mode reads.
    """
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.interpreter import interpreter_builder as builder

    torch.set_num_threads(1)
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    patch_and_call = InterpretedFunction.__call__

    def call(function, *arguments, **keywords):
        if function.fn.__module__.startswith("swin_det"):  # the launch has patched all they use
            return function.rewrite()(*arguments, **keywords)
        return patch_and_call(function, *arguments, **keywords)

    InterpretedFunction.__call__ = call


@contextlib.contextmanager
def run_only_last_window():
    """The interpreter would take hours over the others."""
    from swin_det.ops.triton import attention, attention_kernels

    locate_window = attention_kernels.locate_window

    def locate_last_window(layout, index):
        return locate_window(layout, layout.window_count - 1)

    with (
        mock.patch.object(attention_kernels, "locate_window", locate_last_window),
        mock.patch.object(attention_kernels, "range", lambda *_: [0], create=True),
        mock.patch.object(attention, "count_multiprocessors", return_value=0),
    ):
        yield
