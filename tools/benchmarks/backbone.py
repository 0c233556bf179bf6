"""The backbone beside mmdet, timm, torchvision and transformers."""

import argparse
import dataclasses
import importlib.util
import math
from functools import partial
from typing import Any

from torch import Tensor

from swin_det.model_zoo import get_architecture

from . import flags, steps
from .cases import SYNTAX, Case, parse_cases
from .harness import Bench, describe_machine
from .peers import PEERS, get_installed_peers
from .steps import Entry

TOLERANCE = 1e-4
EXTRAS = ("with_cp", "compile", "onnx", "v1", "portable")
_LEGEND = """
speed: against the fastest eager peer. of rate: the model's FLOP/s over the best matmul's.
peak: above the idle process. kept: what forward leaves allocated for backward."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cases", nargs="*", type=parse_cases, help=SYNTAX)
    flags.add_device(parser)
    flags.add_repeats(parser, 5, ", times 4 for tiny inputs")
    parser.add_argument(
        "--timeout",
        type=float,
        help="on a CPU, stop a contender whose first step takes more seconds than this",
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument(
        "--extras",
        nargs="*",
        choices=EXTRAS,
        default=[],
        help="further rows: ours with checkpointing, timm under torch.compile or in ONNX Runtime, "
        "beside a V2 case our V1 at the same window, and on a GPU ours without Triton",
    )


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    groups = arguments.cases or [parse_cases("headline" if arguments.device == "cpu" else "gpu")]
    results = []
    checked: set[tuple[str, int]] = set()
    with Bench(arguments.device, arguments.timeout) as bench:
        for case in (case for group in groups for case in group):
            entries = _get_entries(case, arguments)
            if (case.arch, case.window) not in checked:
                _check_agreement(bench, entries, case, arguments.device)
                checked.add((case.arch, case.window))
            results.append(_measure(bench, entries, case, arguments))
            _print_result(results[-1])
    print(_LEGEND)
    report = {"machine": describe_machine(arguments.device), "cases": results}
    if importlib.util.find_spec("matplotlib"):
        from .chart import draw_chart

        draw_chart(report, arguments.json.with_suffix(".svg"))
        print(f"The chart is in {arguments.json.with_suffix('.svg')}")
    return report


def _get_entries(case: Case, arguments: argparse.Namespace) -> dict[str, Entry]:
    available = get_installed_peers(get_architecture(case.arch).version)
    peers = [name for name in arguments.peers if name in available]
    entries = {"ours": Entry("ours", {})} | {name: Entry(name, {}) for name in peers}
    on_cpu = arguments.device == "cpu"
    if "portable" in arguments.extras and not on_cpu:
        entries["ours, portable"] = Entry("ours", {"attention": "portable"})
    if "with_cp" in arguments.extras and case.train:
        entries["ours, with_cp"] = Entry("ours", {"with_cp": True})
    if "compile" in arguments.extras:
        # A CPU takes a minute to compile each model, so there timm stands for them all.
        for name in (name for name in peers if name == "timm" or not on_cpu):
            entries[f"{name}, torch.compile"] = Entry(name, {}, "compile")
    exportable = on_cpu and "timm" in peers and case.size and not (case.train or case.precision)
    if "onnx" in arguments.extras and exportable and importlib.util.find_spec("onnxruntime"):
        entries["timm, ONNX Runtime"] = Entry("timm", {}, "onnx")
    return entries


def _require_equal(name: str, maps: list[Tensor], expected: list[Tensor], tolerance: float) -> None:
    error = max(float((a - b).norm() / b.norm()) for a, b in zip(maps, expected, strict=True))
    if not error < tolerance:
        raise SystemExit(f"{name} gives other features (relative error {error:.1e}): not timed.")


def _check_agreement(bench: Bench, entries: dict[str, Entry], case: Case, device: str) -> None:
    """Compare each library's model with our portable one in float32, and then our kernels."""
    models = {name: entry for name, entry in entries.items() if name in PEERS}
    models["ours"] = Entry("ours", {"attention": "portable"})
    features = bench.call_each(
        {name: partial(steps.compute_sample, entry, case, device) for name, entry in models.items()}
    )
    # On a GPU the peers' patch convolution runs in TF32 by default.
    for name, maps in features.items():
        _require_equal(name, maps, features["ours"], TOLERANCE if device == "cpu" else 1e-2)
    precision, tolerance = (None, TOLERANCE) if device == "cpu" else (case.precision, 5e-2)
    maps = bench.call("ours", steps.compute_sample, entries["ours"], case, device, precision)
    _require_equal("ours, with kernels", maps, features["ours"], tolerance)


def _measure(
    bench: Bench, entries: dict[str, Entry], case: Case, arguments: argparse.Namespace
) -> dict[str, Any]:
    def check_extras(outputs: dict[str, list[Tensor]]) -> None:
        tolerance = TOLERANCE if arguments.device == "cpu" and not case.precision else 5e-2
        for name, entry in entries.items():
            if name != entry.library and {name, entry.library} <= outputs.keys():
                maps, expected = (
                    steps.normalize_features(outputs[n]) for n in (name, entry.library)
                )
                _require_equal(name, maps, expected, tolerance)

    has_extras = any(name != entry.library for name, entry in entries.items())
    contenders = {
        n: partial(steps.make_step, e, case, arguments.device) for n, e in entries.items()
    }
    if "v1" in arguments.extras and "v2" in case.arch:
        v1_case = dataclasses.replace(case, arch=case.arch.replace("v2", ""))
        contenders["ours, as V1"] = partial(
            steps.make_step, entries["ours"], v1_case, arguments.device
        )
    # Short steps are noisy and cheap, so they get more repeats.
    small = case.size is not None and case.batch * math.prod(case.size) < 100_000
    repeats = arguments.repeats * (4 if small else 1)
    profiled = [] if arguments.device == "cpu" else ["ours"]
    measured = bench.compare(contenders, repeats, check_extras if has_extras else None, profiled)
    rate = bench.call("ours", steps.measure_matmul_rate, case, arguments.device)
    fastest_peer = min((m.seconds for name, m in measured.items() if name in PEERS), default=None)
    rows = {
        name: {
            "seconds": m.seconds,
            "samples": m.samples,
            "timed_out": m.timed_out,
            "speed_over_fastest_peer": fastest_peer and fastest_peer / m.seconds,
            "share_of_matrix_rate": _count_flops(case) / m.seconds / rate,
            "peak_bytes": m.peak_bytes - m.idle_bytes,
            "kernel_seconds": m.profile and m.profile.kernel_seconds,
            "launch_count": m.profile and m.profile.launch_count,
            "kept_bytes": bench.call(name, steps.get_kept_bytes)
            if case.train and not m.timed_out
            else 0,
        }
        for name, m in measured.items()
    }
    return {"case": case.name, "matrix_flops_per_second": rate, "rows": rows}


def _count_flops(case: Case) -> float:
    """Return the FLOPs of the model's matmuls, without padding or recomputation."""
    shape, flops = get_architecture(case.arch), 0
    for batch, _, height, width in next(case.shapes()):
        for stage, depth in enumerate(shape.depths):
            stride, channels = 4 * 2**stage, shape.embed_dims * 2**stage
            tokens = batch * math.ceil(height / stride) * math.ceil(width / stride)
            inputs = 2 * channels if stage else 3 * 4 * 4
            flops += 2 * tokens * channels * (inputs + depth * (12 * channels + 2 * case.window**2))
    return flops * (3 if case.train else 1)


def _print_result(result: dict[str, Any]) -> None:
    print(
        f"\n{result['case']}  (matrix rate {result['matrix_flops_per_second'] / 1e9:.0f} GFLOP/s)"
    )
    print(f"  {'':28}{'seconds':>9}{'speed':>8}{'of rate':>9}{'peak MB':>9}{'kept MB':>9}")
    for name, row in result["rows"].items():
        if row["timed_out"]:
            print(f"  {name:28}stopped after {row['seconds']:g} s, which counts as its time")
            continue
        print(
            f"  {name:28}{row['seconds']:9.4f}{row['speed_over_fastest_peer'] or math.nan:7.2f}×"
            f"{row['share_of_matrix_rate']:9.0%}{row['peak_bytes'] / 1e6:9.0f}"
            f"{row['kept_bytes'] / 1e6:9.0f}",
            flush=True,
        )
        if row["launch_count"]:
            print(f"    {row['launch_count']} launches, {row['kernel_seconds']:.4f} s in kernels")
