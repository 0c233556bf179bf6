"""Window attention alone, its copies included, beside mmdet, timm and torchvision.

A step runs the attention of every block of a backbone, each on a map of its stage's size. The
libraries pad, roll and partition on either side of their projections, so the projections cannot be
cut out. They run once, in the warm-up, and are replayed at no cost from then on.
"""

import argparse
import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_det.model_zoo import get_architecture
from swin_det.ops.attention import window_attention

from . import flags, peers
from .cases import Case, parse_cases
from .harness import Bench, describe_machine

Branch = Callable[
    [Tensor], Tensor
]  # (N, H, W, C), from before the qkv projection to after the last.

# transformers is absent: its copies share one method with its norms and its MLP.
PEERS = ("mmdet", "timm", "torchvision")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "cases",
        nargs="*",
        type=parse_cases,
        help="as for the backbone, with a fixed size: gpu, or swin_t:2x800x1344:train:bfloat16",
    )
    flags.add_device(parser)
    flags.add_repeats(parser, 20)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    device = arguments.device
    groups = arguments.cases or [parse_cases("headline" if device == "cpu" else "gpu")]
    cases = [case for group in groups for case in group]
    if any(case.size is None for case in cases):
        raise SystemExit("Replayed projections need a fixed size: give NxHxW in place of stream.")
    paths = ["portable"] if device == "cpu" else ["portable", "triton"]
    results, checked = [], set()
    with Bench(device) as bench:
        for case in cases:
            installed = peers.get_installed_peers(get_architecture(case.arch).version)
            names = [*paths, *(name for name in arguments.peers if name in installed)]
            if (case.arch, case.window) not in checked:
                _check_agreement(bench, names, case, device)
                checked.add((case.arch, case.window))
            results.append(_measure(bench, names, case, arguments))
    return {"machine": describe_machine(device), "cases": results}


def _check_agreement(bench: Bench, names: list[str], case: Case, device: str) -> None:
    """In float32, at two whole windows each way: libraries differ by design on other maps."""
    size = (64 * case.window,) * 2
    small = dataclasses.replace(case, batch=1, size=size, train=False, precision=None)
    samples = bench.call_each(
        {name: partial(_compute_sample, name, small, device) for name in names}
    )
    for name, sample in samples.items():
        error = float((sample - samples["portable"]).norm() / sample.norm())
        if not error < 1e-4:
            raise SystemExit(f"{name} attends differently (relative error {error:.1e}): not timed.")


def _compute_sample(name: str, case: Case, device: str) -> Tensor:
    return torch.cat([x.flatten() for x in _make_step(name, case, device)()]).cpu()


def _measure(
    bench: Bench, names: list[str], case: Case, arguments: argparse.Namespace
) -> dict[str, Any]:
    contenders = {name: partial(_make_step, name, case, arguments.device) for name in names}
    seconds = {name: m.seconds for name, m in bench.compare(contenders, arguments.repeats).items()}
    fastest_peer = min((seconds[name] for name in names if name in PEERS), default=None)
    print(f"\n{case.name}\n  {'':16}{'ms':>10}{'speed':>8}")
    rows = {}
    for name, duration in seconds.items():
        speed = fastest_peer and fastest_peer / duration
        rows[name] = {"seconds": duration, "speed_over_fastest_peer": speed}
        print(f"  {name:16}{1000 * duration:10.2f}{speed or math.nan:7.2f}×", flush=True)
    return {"case": case.name, "rows": rows}


def _make_step(name: str, case: Case, device: str) -> Callable[[], list[Tensor]]:
    """`name` is a peer, or one of our attention paths."""
    assert case.size is not None
    library, options = (name, {}) if name in PEERS else ("ours", {"attention": name})
    model: Any = peers.build(library, case.arch, case.window, case.size, **options)
    model.to(device).train(case.train)
    if name == "triton" and model.attention_path(device) != "triton":
        raise RuntimeError(f"The Triton kernel does not run on {device}: see docs/gpu.md.")
    width = get_architecture(case.arch).embed_dims
    generator = torch.Generator().manual_seed(0)
    work: list[tuple[Branch, Tensor]] = []
    for stage, branches in enumerate(_iter_branches(library, model)):
        sides = (math.ceil(side / 2 ** (stage + 2)) for side in case.size)
        # Float32, as norms and residual sums leave it under autocast.
        x = torch.randn(case.batch, *sides, width * 2**stage, generator=generator).to(device)
        work += [(branch, x.detach().requires_grad_(case.train)) for branch in branches]
    projections = _Projections(model)
    leaves = [*(x for _, x in work), *model.parameters()]
    dtype, mixed = getattr(torch, case.precision or "bfloat16"), case.precision is not None

    def step() -> list[Tensor]:
        with (
            torch.set_grad_enabled(case.train),
            torch.autocast(torch.device(device).type, dtype, enabled=mixed),
            mock.patch.object(F, "linear", projections),
        ):
            outputs = [branch(x) for branch, x in work]
        if case.train:
            # Unlike `backward`, this spends no time on copying gradients into `.grad`.
            torch.autograd.grad(outputs, leaves, [x.detach() for x in outputs], allow_unused=True)
        return outputs

    return step


def _iter_branches(library: str, model: Any) -> Iterator[list[Branch]]:
    """The attention of each block, stage by stage."""
    if library == "ours":
        for stage in model.stages:
            yield [partial(_run_our_attention, block) for block in stage.blocks]
    elif library == "mmdet":
        for stage in model.model.stages:
            yield [partial(_run_on_tokens, block.attn) for block in stage.blocks]
    elif library == "timm":
        for stage in model.model.layers:
            yield [block._attn for block in stage.blocks]
    else:
        for stage in model.model.features[1::2]:
            yield [block.attn for block in stage]


def _run_our_attention(block: Any, x: Tensor) -> Tensor:
    attention = block.attn.w_msa
    params = attention.compute_attention_params()
    qkv = F.linear(x, attention.qkv.weight, params.qkv_bias)
    output = window_attention(qkv, params, block.attn.get_grid(x), attention.backend)
    return F.linear(output, attention.proj.weight, attention.proj.bias)


def _run_on_tokens(attention: Any, x: Tensor) -> Tensor:
    return attention(x.flatten(1, 2), x.shape[1:3]).view(x.shape)


class _Projections:
    """Replaces `F.linear`, and computes each projection of `model` only the first time."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._linear = F.linear
        ends = ("qkv.weight", "proj.weight")
        self._weights = {weight for name, weight in model.named_parameters() if name.endswith(ends)}
        self._recorded: dict[Tensor, tuple[Tensor, Tensor]] = {}

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight not in self._weights:
            return self._linear(x, weight, bias)
        if weight not in self._recorded:
            with torch.no_grad():
                gradient = torch.randn(x.shape, dtype=x.dtype, device=x.device)
                self._recorded[weight] = self._linear(x, weight, bias), gradient
        return _Replay.apply(x, self._recorded[weight])


class _Replay(torch.autograd.Function):
    """Returns a stored output in forward, and a stored gradient in backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, recorded: tuple[Tensor, Tensor]) -> Tensor:
        result, ctx.gradient = recorded
        return result.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient, None
