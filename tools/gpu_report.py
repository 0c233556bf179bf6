"""Check and time swin-det on this machine's GPU, and write the results as Markdown tables."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from swin_det.model_zoo import list_config_names

from benchmarks.training import write_coco_subset  # isort: skip

ROOT = Path(__file__).resolve().parents[1]
CHECKS = ("tests", "configs", "nccl", "finetune", "sanitizer")
TIMINGS = ("training", "step", "inference", "backbone")
BYTES_PER_JOB, CORES_PER_JOB = 9 * 2**30, 2
OVERRIDES = ("--cfg-options", "cuda_graphs=True")
GPU_TESTS = ("tests/ops", "tests/models", "tests/openmmlab/models")


def parse_arguments() -> argparse.Namespace:
    data = Path(os.environ.get("SWIN_DET_TEST_DATA", "data"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coco", type=Path, default=data / "tiny_coco", help="in COCO's layout")
    parser.add_argument("--finetune-data", type=Path, default=data / "fruits_nuts", metavar="DIR")
    parser.add_argument("--pretrained", default="imagenet", help="Swin-T weights to fine-tune")
    parser.add_argument("--sections", nargs="+", choices=(*CHECKS, *TIMINGS))
    parser.add_argument("--compile", action="store_true", help="also time compiled peers (slow)")
    parser.add_argument("--out", type=Path, default=Path("work_dirs", "gpu_report"), metavar="DIR")
    return parser.parse_args()


def run_command(name: str, command: Sequence[Any], output_directory: Path, **env: str) -> bool:
    """Run `command` with its output in NAME.log, and return whether it succeeded."""
    start = time.perf_counter()
    with (output_directory / f"{name}.log").open("w") as log:
        status = subprocess.call(
            list(map(str, command)), stdout=log, stderr=log, cwd=ROOT, env=os.environ | env
        )
    outcome = "FAILED" if status else "passed"
    print(f"{name}: {outcome} in {time.perf_counter() - start:.0f} s", flush=True)
    return not status


def list_checks(
    arguments: argparse.Namespace, directory: Path, job_count: int
) -> Iterator[tuple[str, str, list[Any]]]:
    """Yield the section, name and command of each check, the longest first."""
    python, train = sys.executable, ROOT / "tools/train.py"
    pytest = [python, "-m", "pytest", "-m", "gpu and not slow", "-q", "--tb=short", "-n", job_count]
    yield "tests", "tests", [*pytest, *GPU_TESTS]
    if shutil.which("compute-sanitizer"):
        sanitizer = ["compute-sanitizer", "--tool=memcheck", "--error-exitcode=1"]
        yield "sanitizer", "sanitizer", [*sanitizer, python, "-m", "tests.ops.triton.sanitizer"]
    options = [f"--data={arguments.finetune_data.resolve()}", f"--work-dir={directory}/finetune"]
    options += ["--seed=0", *OVERRIDES, f"model.backbone.pretrained={arguments.pretrained}"]
    yield "finetune", "finetune", [python, train, "finetune.py", *options]

    write_coco_subset(arguments.coco, directory / "coco", 16, 4)
    options = [f"--data={directory}/coco", "--epochs=1", "--amp", *OVERRIDES]
    options += ["model.backbone.pretrained=None", "train_dataloader.num_workers=1"]
    torchrun = [python, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=1"]
    command = [*torchrun, train, "mask_rcnn_swin_t.py", f"--work-dir={directory}/nccl", *options]
    yield "nccl", "nccl", command
    for config in list_config_names():
        name = config.removesuffix(".py")
        if name != "finetune":
            yield (
                "configs",
                name,
                [python, train, config, f"--work-dir={directory}/{name}", *options],
            )


def run_checks(arguments: argparse.Namespace, sections: Sequence[str]) -> tuple[list[str], bool]:
    """Run the checks side by side. Return their table, and whether all passed."""
    memory = torch.cuda.get_device_properties(0).total_memory
    job_count = max(min(memory // BYTES_PER_JOB, (os.cpu_count() or 1) // CORES_PER_JOB), 1)
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(job_count) as executor:
        directory, futures = Path(name), {}
        for section, name, command in list_checks(arguments, directory, job_count):
            if section in sections:
                # The caching allocator would hide an overrun from the sanitizer.
                env = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if section == "sanitizer" else {}
                env["OMP_NUM_THREADS"] = "1"
                futures[name] = executor.submit(run_command, name, command, arguments.out, **env)
        passed = {name: future.result() for name, future in futures.items()}
        results = {name: "passed" if passed[name] else "**failed**" for name in passed}
        if passed.get("finetune"):
            metrics = json.loads((directory / "finetune/metrics.json").read_text())
            scores = [f"{key} {metrics[key]:.3f}" for key in metrics if key.endswith("_mAP")]
            results["finetune"] = ", ".join(scores)
    if "tests" in results:
        results["tests"] = (arguments.out / "tests.log").read_text().splitlines()[-1]
    return format_table(["check", "result"], results.items()), all(passed.values())


def list_timings(arguments: argparse.Namespace) -> dict[str, list[Any]]:
    coco = arguments.coco.resolve()
    return {
        "training": ["training", f"--data={coco}"],
        "step": ["detector", f"--data={coco}", "--amp"],
        "inference": ["inference", f"--images={coco}/val2017"],
        "backbone": ["backbone", "gpu", *(["--extras", "compile"] if arguments.compile else [])],
    }


# The heading and the formatter of each value that a benchmark may report.
COLUMNS = {
    "seconds": ("ms", lambda value: f"{value * 1e3:.1f}"),
    "seconds_per_image": ("ms per image", lambda value: f"{value * 1e3:.1f}"),
    "speed_over_stock": ("speed", "{:.2f}×".format),
    "speed_over_fastest_peer": ("speed", "{:.2f}×".format),
    "kernel_seconds": ("kernel ms", lambda value: f"{value * 1e3:.1f}"),
    "kernel_count": ("kernels", "{:.0f}".format),
    "launch_count": ("launches", "{:.0f}".format),
    "wait_count": ("host waits", "{:.0f}".format),
    "peak_bytes": ("peak MB", lambda value: f"{value / 1e6:.0f}"),
    "reserved_bytes": ("reserved MB", lambda value: f"{value / 1e6:.0f}"),
}


def find_rows(results: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each dict of measurements in a benchmark's JSON, with the keys that lead to it."""
    if isinstance(results, list):
        results = {item.get("case", ""): item for item in results if isinstance(item, dict)}
    if not isinstance(results, dict):
        return
    if {"seconds", "seconds_per_image"} & results.keys():
        yield ", ".join(path), results
    for key, value in results.items():
        yield from find_rows(value, path if key in ("cases", "rows") else (*path, key))


def format_timings(path: Path) -> list[str]:
    rows = list(find_rows(json.loads(path.read_text())))
    keys = [key for key in COLUMNS if any(row.get(key) is not None for _, row in rows)]
    cells = [
        [label, *("" if row.get(key) is None else COLUMNS[key][1](row[key]) for key in keys)]
        for label, row in rows
    ]
    return format_table(["case", *(COLUMNS[key][0] for key in keys)], cells)


def format_table(headings: Sequence[str], rows: Any) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows)]


def main() -> int:
    arguments = parse_arguments()
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no CUDA device. `swin-det env` shows what is installed.")
    arguments.out = arguments.out.resolve()
    arguments.out.mkdir(parents=True, exist_ok=True)
    sections, succeeded = arguments.sections or (*CHECKS, *TIMINGS), True
    report_path = arguments.out / "report.md"
    lines = [f"# {torch.cuda.get_device_name()}, torch {torch.__version__}"]
    if set(sections) & set(CHECKS):
        table, succeeded = run_checks(arguments, sections)
        lines += ["", "## checks", "", *table]
    for name, options in list_timings(arguments).items():
        report_path.write_text("\n".join(lines) + "\n")
        if name in sections:
            path = arguments.out / f"{name}.json"
            command = [sys.executable, ROOT / "tools/benchmark.py", *options]
            passed = run_command(name, [*command, "--device=cuda", f"--json={path}"], arguments.out)
            lines += ["", f"## {name}", "", *(format_timings(path) if passed else ["**failed**"])]
            succeeded &= passed
    report_path.write_text("\n".join(lines) + "\n")
    print("\n".join(lines), f"\nThe report and the logs are in {arguments.out}.", sep="\n")
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
