"""Builds, with no GPU, the binaries that the op would launch on one."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from swin_det.ops.portable_attention import KERNEL_HEAD_DIM as HEAD_DIM
from swin_det.ops.triton.attention import Launcher


class StubDriver:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.target  # only a key to the kernel's cache

    def get_current_stream(self, device):
        return None


@contextmanager
def compile_launches(capability):
    """Compile each launch for a GPU and do not run it. Yield the list of compiled kernels."""
    kernels, run = [], triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        kernels.append(run(kernel, *arguments, warmup=True, **options))

    with (
        mock.patch.object(driver, "_active", StubDriver(capability)),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        yield kernels


def build_attention(capability, dtype, version, window, *, size=(2, 30, 45), heads=3, shift=0):
    """Return the compiled attention kernels of one call, forward and backward."""
    qkv = torch.empty(*size, 3 * heads * HEAD_DIM, dtype=dtype)
    table = torch.empty((2 * window - 1) ** 2, heads)
    logit_scale = torch.empty(heads) if version == 2 else None
    launcher = Launcher(qkv, torch.empty(qkv.shape[-1]), table, logit_scale, 0.2, window, shift)
    with compile_launches(capability) as kernels:
        output, log_sums = launcher.run_forward()
        launcher.run_backward(output, output, log_sums, full_bias_grad=shift > 0)
    return kernels


def get_resource_usage(kernel):
    """Return cuobjdump's counts: REG per thread, and STACK and LOCAL, the bytes that spill."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        report = subprocess.check_output(command, text=True)
    return {name: int(value) for name, value in re.findall(r"([A-Z]+):(\d+)", report)}
