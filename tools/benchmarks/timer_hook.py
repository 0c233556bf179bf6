"""A hook that times a training command from inside, and then ends it."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

_MEMORY_INTERVAL = 10  # It divides the log interval, at which mmengine resets the peak.


@HOOKS.register_module()
class StepTimerHook(Hook):
    """Writes the mean seconds of the second half of `step_count` steps, and the peak memory."""

    def __init__(self, step_count: int, path: str) -> None:
        self.step_count, self.path = step_count, Path(path)
        self.result = {"peak_bytes": 0.0, "reserved_bytes": 0.0}
        self.start = 0.0

    def after_train_iter(self, runner: Any, *_: Any, **__: Any) -> None:
        step, first_step = runner.iter + 1, self.step_count // 2
        if torch.cuda.is_initialized():
            if step in (first_step, self.step_count):
                torch.cuda.synchronize()
            if step % _MEMORY_INTERVAL == 0:
                peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
                for key, peak in zip(self.result, peaks, strict=True):
                    self.result[key] = max(self.result[key], peak)
        if step == first_step:
            self.start = time.perf_counter()
        if step == self.step_count:
            seconds = (time.perf_counter() - self.start) / (step - first_step)
            self.path.write_text(json.dumps(dict(self.result, seconds=seconds)))
            sys.exit(0)
