"""Fair timing: each contender runs in its own process, in alternation, after a warm-up."""

import ctypes
import gc
import importlib.metadata
import multiprocessing
import os
import pickle
import platform
import re
import signal
import statistics
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ProcessPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

# A picklable function that sets a job up and returns the step to time.
Contender = Callable[[], Callable[[], Any]]

_step: Callable[[], Any] | None = None


class GpuProfile(NamedTuple):
    """What one step does on the GPU."""

    kernel_seconds: float
    kernel_count: int
    launch_count: int  # The host's calls that start work. A CUDA graph is one.
    wait_count: int  # The times that the host waits for a stream to drain.


@dataclass
class Measurement:
    """One contender's results. Memory is the GPU's if the job uses one, else the process's."""

    samples: list[float] = field(default_factory=list)
    idle_bytes: int = 0  # After setup.
    peak_bytes: int = 0
    profile: GpuProfile | None = None
    timed_out: bool = False  # The only sample is then a lower bound.

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)


class Bench:
    """Keeps one process for each contender's name, so that each library is imported once.

    Args:
        device: with "cuda", the contenders do their untimed work concurrently.
        timeout: the seconds after which a CPU contender's warm-up step is stopped.
    """

    def __init__(self, device: str = "cpu", timeout: float | None = None) -> None:
        self._on_cpu, self._timeout = device == "cpu", timeout
        self._workers: dict[str, ProcessPoolExecutor] = {}
        self._is_memory_low = False

    def __enter__(self) -> "Bench":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers.values():
            worker.shutdown()

    def call(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run `function` in the contender's process, and return its result."""
        return pickle.loads(self._submit(name, function, *arguments).result())

    def call_each(self, calls: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
        """Run untimed work in several contenders' processes, and return the results by name."""
        if not self._on_cpu:
            futures = {name: self._submit(name, call) for name, call in calls.items()}
            return {name: pickle.loads(future.result()) for name, future in futures.items()}
        results = {}
        for name, call in calls.items():
            results[name] = self.call(name, call)
            self._release_memory_if_low()
        return results

    def compare(
        self,
        contenders: Mapping[str, Contender],
        repeats: int = 5,
        check: Callable[[dict[str, Any]], None] | None = None,
        profiled: Collection[str] = (),
    ) -> dict[str, Measurement]:
        """Warm each step up once, then time the steps in alternation.

        Args:
            check: receives the warm-up steps' outputs, by name.
            profiled: the contenders whose GPU kernel time and launches to measure afterwards.
        """
        self._is_memory_low, keep_output = False, check is not None
        ready = self._warm_up_each(contenders, keep_output)
        results = {name: Measurement(idle_bytes=idle) for name, (idle, _) in ready.items()}
        if check is not None:
            check({name: output for name, (_, output) in ready.items()})
        for _ in range(repeats):
            for name, result in results.items():
                result.samples.append(self.call(name, _time_step, not self._on_cpu))
                self._release_memory_if_low()
        for name in profiled:
            results[name].profile = self.call(name, _profile_step)
        for name, peak_bytes in self.call_each(dict.fromkeys(results, _tear_down)).items():
            results[name].peak_bytes = peak_bytes
        stopped = Measurement([self._timeout or 0], timed_out=True)
        return {name: results.get(name, stopped) for name in contenders}

    def _warm_up_each(
        self, contenders: Mapping[str, Contender], keep_output: bool
    ) -> dict[str, Any]:
        """Return the result of `_warm_up` for each contender that does not time out."""
        self.call_each({name: partial(_set_up, c) for name, c in contenders.items()})
        if self._timeout is None or not self._on_cpu:
            return self.call_each(dict.fromkeys(contenders, partial(_warm_up, keep_output)))
        results = {}
        for name in contenders:
            process_id = self.call(name, os.getpid)
            future = self._submit(name, _warm_up, keep_output)
            if wait([future], self._timeout).done:
                results[name] = pickle.loads(future.result())
                self._release_memory_if_low()
            else:
                os.kill(process_id, signal.SIGKILL)
                self._workers.pop(name).shutdown()
        return results

    def _submit(self, name: str, function: Callable[..., Any], *arguments: Any) -> Future[bytes]:
        if name not in self._workers:
            self._workers[name] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        return self._workers[name].submit(_call_and_pickle, function, *arguments)

    def _release_memory_if_low(self) -> None:
        """Idle processes retain freed memory. Once it is low, all release it after each step."""
        largest = max(self.call(name, process_bytes, "VmHWM") for name in self._workers)
        self._is_memory_low |= _read_proc_bytes("/proc/meminfo", "MemAvailable") < 2 * largest
        if self._is_memory_low:
            for name in self._workers:
                self.call(name, _release_memory)


def describe_machine(device: str = "cpu") -> dict[str, Any]:
    """Return the hardware and the versions to report with a result."""
    cpu = torch.cpu.get_capabilities().get("cpu_name", platform.processor())
    return {
        "device": cpu if device == "cpu" else torch.cuda.get_device_name(device),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "torch": importlib.metadata.version("torch"),
    }


def timed(step: Callable[[], Any]) -> float:
    """Return the seconds that one call takes, including the GPU's work."""
    start = time.perf_counter()
    step()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def process_bytes(entry: str = "VmRSS") -> int:
    """Return Linux's count of this process's memory: "VmRSS" now, or "VmHWM" at its peak."""
    return _read_proc_bytes("/proc/self/status", entry)


def _read_proc_bytes(path: str, entry: str) -> int:
    match = re.search(rf"{entry}:\s*(\d+) kB", Path(path).read_text())
    assert match is not None
    return int(match[1]) * 1024


def _call_and_pickle(function: Callable[..., Any], *arguments: Any) -> bytes:
    # Plain pickling keeps torch from moving results into shared memory.
    return pickle.dumps(function(*arguments))


def _release_memory() -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def _set_up(contender: Contender) -> None:
    global _step
    _step = contender()
    _release_memory()


def _warm_up(keep_output: bool) -> tuple[int, Any]:
    """Run the step once. Return the memory in use before it ran, and its output."""
    assert _step is not None
    if not torch.cuda.is_initialized():
        Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
        idle_bytes, output = process_bytes(), _step()
        return idle_bytes, output if keep_output else None
    idle_bytes, output = torch.cuda.memory_allocated(), _step()
    output = tree_map_only(torch.Tensor, torch.Tensor.cpu, output) if keep_output else None
    torch.cuda.reset_peak_memory_stats()  # A compiler's trial runs are not part of a step.
    torch.cuda.empty_cache()
    return idle_bytes, output


def _time_step(shares_gpu: bool) -> float:
    assert _step is not None
    if not shares_gpu:
        time.sleep(0.02)  # The previous contender's threads spin briefly before they sleep.
        return timed(_step)
    timed(_step)  # Wakes the host and the device, and refills the allocator's cache.
    seconds = timed(_step)
    torch.cuda.empty_cache()  # All contenders' caches together may not fit on the GPU.
    return seconds


def _profile_step() -> GpuProfile:
    assert _step is not None
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile:
        timed(_step)
    events = profile.events()
    kernels = [e for e in events if e.device_type.name == "CUDA" and not e.is_user_annotation]
    calls = [e.name for e in events if e.device_type.name == "CPU" and e.name.startswith("cu")]
    return GpuProfile(
        kernel_seconds=sum(event.device_time for event in kernels) / 1e6,
        kernel_count=len(kernels),
        launch_count=sum(bool(re.search("Launch|Memcpy|Memset", name)) for name in calls),
        wait_count=calls.count("cudaStreamSynchronize"),
    )


def _tear_down() -> int:
    global _step
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # What stays reserved includes the pool of any CUDA graphs.
        peak_bytes = max(torch.cuda.max_memory_allocated(), torch.cuda.memory_reserved())
    else:
        peak_bytes = process_bytes("VmHWM")
    _step = None
    _release_memory()
    torch.cuda.empty_cache()
    return peak_bytes
