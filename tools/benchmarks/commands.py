"""Running our scripts and MMDetection's as child processes."""

import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

TOOLS_DIRECTORY = Path(__file__).resolve().parents[1]
OUR_TRAIN_SCRIPT = TOOLS_DIRECTORY / "train.py"
STOCK_CONFIG = "configs/swin/mask-rcnn_swin-t-p4-w7_fpn_1x_coco.py"


def find_in_mmdet(name: str) -> Path:
    """Return the path of a config or script that mmdet's wheel ships."""
    spec = importlib.util.find_spec("mmdet")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent / ".mim" / name


def run_script(script: Path, arguments: list[str], log_path: Path) -> dict[str, float]:
    """Return the script's seconds and peak resident memory. It can import `benchmarks`."""
    print(f"Running {script}, with its output in {log_path}", flush=True)
    search_path = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(TOOLS_DIRECTORY)]))
    start = time.perf_counter()
    with log_path.open("w") as log:
        process = subprocess.Popen(
            [sys.executable, str(script), *arguments],
            stdout=log,
            stderr=subprocess.STDOUT,
            env=dict(os.environ, PYTHONPATH=search_path),
        )
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{script} failed: see {log_path}.")
    return {"seconds": time.perf_counter() - start, "peak_bytes": usage.ru_maxrss * 1024}
