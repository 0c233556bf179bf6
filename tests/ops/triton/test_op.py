"""The op as torch sees it, alone and in a backbone."""

import os

import pytest
import torch

from swin_det.ops import backend
from swin_det.ops.attention import get_unsupported_reason
from swin_det.ops.triton.attention import check_arguments, fused_window_attention
from tests.ops.triton import checks
from tests.ops.triton.checks import SMALL

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
SHALLOW = dict(embed_dims=32, depths=(2, 2), num_heads=(1, 2), out_indices=(0, 1), window_size=4)


@pytest.mark.parametrize(("version", "dtype"), [(1, torch.float32), (2, torch.float16)], ids=str)
def test_passes_opcheck(run, version, dtype):
    run(checks.passes_opcheck, SMALL, version, dtype)


def test_compiles_once_for_all_sizes(run):
    run(checks.compiles_once_for_all_sizes, SMALL, torch.float16)


@pytest.mark.parametrize(
    ("arch", "dtype", "with_cp"),
    [
        ("swin_t", torch.float32, True),
        ("swin_t", torch.float16, False),
        ("swinv2_t", torch.float32, False),
        ("swinv2_t", torch.float16, False),
    ],
    ids=str,
)
def test_backbone_matches_portable(run, arch, dtype, with_cp):
    options = {**SHALLOW, "with_cp": with_cp, "drop_path_rate": 0.5}
    run(checks.backbone_matches_portable, arch, dtype, (2, 3, 18, 11), options)


@pytest.mark.parametrize(
    ("arch", "options", "dtype", "hooked_block"),
    [
        ("swin_t", dict(qkv_bias=False, patch_norm=False), torch.float32, "stages.0.blocks.1"),
        ("swin_t", dict(frozen_stages=1), torch.float16, "stages.1.blocks.0"),
        ("swinv2_t", dict(with_cp=True), torch.float16, "stages.0.blocks.1"),
    ],
    ids=str,
)
def test_modified_backbone_matches_portable(run, arch, options, dtype, hooked_block):
    options = {**SHALLOW, "drop_path_rate": 0.3, **options}
    run(checks.modified_backbone_matches_portable, arch, options, dtype, hooked_block)


def test_backbone_compiles_whole(run):
    run(
        checks.backbone_compiles_whole,
        {**SHALLOW, "depths": (2,), "num_heads": (1,), "out_indices": (0,)},
    )


def test_interpreter_stays_in_its_own_process(interpret):
    assert "TRITON_INTERPRET" not in os.environ
    assert "NVIDIA GPU" in get_unsupported_reason(CPU, torch.float32, 32, 7)


def test_interpreter_refuses_bfloat16(interpret):
    assert "bfloat16" in interpret(checks.find_unsupported_reason, torch.bfloat16, 32, 7)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "window", "named"),
    [
        (torch.float64, 32, 7, "float64"),
        (torch.float16, 16, 7, "not 16"),
        (torch.float16, 64, 7, "not 64"),
        (torch.float16, 32, 33, "not 33"),
    ],
)
def test_names_what_it_does_not_cover(dtype, head_dim, window, named):
    assert named in get_unsupported_reason(CUDA, dtype, head_dim, window)


def test_attention_dropout_takes_the_portable_path_in_training(run):
    run(checks.dropout_falls_back, SHALLOW)


def test_refuses_tensors_on_several_devices():
    qkv, qkv_bias, table, *_ = checks.make_inputs(SMALL, 1, torch.float32, CPU)
    with pytest.raises(ValueError, match="one device"):
        check_arguments(qkv, qkv_bias.to("meta"), table, None, 7, 3)


def test_needs_triton(monkeypatch):
    monkeypatch.setattr(backend, "find_spec", lambda name: None)
    assert "not installed" in get_unsupported_reason(CUDA, torch.float16, 32, 7)


def test_needs_ampere(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "NVIDIA GPU" in get_unsupported_reason(torch.device("cuda"), torch.float16, 32, 7)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "7.5" in get_unsupported_reason(CUDA, torch.float16, 32, 7)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    assert get_unsupported_reason(CUDA, torch.float16, 32, 7) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(qkv=torch.zeros(30, 96)), "N, H, W, 3C"),
        (dict(qkv_bias=torch.zeros(32)), "qkv_bias"),
        (dict(window=8), "225 bias rows"),
        (dict(logit_scale=torch.ones(2)), "logit_scale"),
        (dict(shift=7), "from 0 to 6"),
        (dict(qkv=torch.zeros(96).expand(2**11, 2**10, 2**10, 96)), "split the batch"),
        ({}, "NVIDIA GPU"),
    ],
)
def test_refuses_what_it_cannot_run(change, message):
    names = ("qkv", "qkv_bias", "bias_table", "logit_scale")
    tensors = dict(zip(names, checks.make_inputs(SMALL, 2, torch.float32, CPU), strict=False))
    with pytest.raises(ValueError, match=message):
        fused_window_attention(**{**tensors, "scale": 1.0, "window": 7, "shift": 3, **change})
