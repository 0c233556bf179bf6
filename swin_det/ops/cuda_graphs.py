"""Replaying a function of fixed-shape tensors as one CUDA graph per input layout."""

import logging
import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

logger = logging.getLogger(__name__)

MAX_GRAPHS = 256  # Multi-scale training meets a few hundred shapes. Further ones run eagerly.
_MAX_COUNTED_LAYOUTS = 4096
_MAX_QUEUED_CALLS = 3  # Bounds the batches that the host uploads ahead of the device.
_ALIGNMENT = 256  # bytes

GraphFunction = Callable[..., Sequence[Tensor | None]]


class _Field(NamedTuple):
    start: int
    stop: int
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class PackedTensors:
    """Tensors in one byte buffer, which takes one transfer between processes and one to a GPU."""

    buffer: Tensor
    layout: tuple[_Field | None, ...]

    @classmethod
    def allocate(
        cls, templates: Sequence[Tensor | None], allocator: Callable[[int], Tensor]
    ) -> "PackedTensors":
        """Lay out tensors like `templates` in `allocator(byte_count)`, without filling them."""
        layout: list[_Field | None] = []
        start = 0
        for x in templates:
            if x is None:
                layout.append(None)
                continue
            layout.append(_Field(start, start + x.nbytes, tuple(x.shape), x.dtype))
            start += math.ceil(x.nbytes / _ALIGNMENT) * _ALIGNMENT
        return cls(allocator(start), tuple(layout))

    def unpack(self) -> list[Any]:
        """Return views of the buffer, with None for each template that was None."""
        return [
            field and self.buffer[field.start : field.stop].view(field.dtype).view(field.shape)
            for field in self.layout
        ]


class OperatorRecorder(TorchDispatchMode):
    """Counts the operators that compute, and lists those that a CUDA graph cannot contain."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.host_operators: list[str] = []

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        is_view = operator.is_view or name == "_unsafe_view"
        if not (is_view or "empty" in name):
            self.counts[name] += 1
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, Tensor)]
        if name.startswith("index"):
            indices = args[1] if isinstance(args[1], list | tuple) else ()
            reads_device = any(x is not None and x.dtype == torch.bool for x in indices)
        else:
            tags = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
            reads_device = any(tag in operator.tags for tag in tags)
        if name == "lift_fresh":  # `torch.tensor`, or a Python number assigned to a slice
            uses_host_memory = not tensors[0].is_cpu
        else:
            uses_host_memory = not is_view and any(
                x.is_cpu and x.ndim and x.numel() for x in tensors
            )
        if reads_device or uses_host_memory:
            self.host_operators.append(name)
        return result


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    outputs: Sequence[Tensor | None]


class GraphCache:
    """Runs functions on packed inputs, and captures a graph when an input layout recurs.

    All graphs share one input buffer and one memory pool, so calls take turns.
    A function's first call builds kernels and constants. Its second is checked for operators that
    cannot be captured. On any device but CUDA, or without `captures`, every call runs eagerly.
    """

    def __init__(self, device: torch.device, captures: bool = True) -> None:
        self.device, self.captures = device, captures
        self.replay_count = 0
        self._graphs: dict[tuple[str, Hashable], _Graph] = {}
        self._seen_keys: set[tuple[str, Hashable]] = set()
        self._call_counts: Counter[str] = Counter()
        self._eager_names: set[str] = set()
        self._logged_messages: set[str] = set()
        self._input_buffer = torch.empty(0, dtype=torch.uint8, device=device)
        self._pending_events: deque[torch.cuda.Event] = deque()
        self._pool: Any = None
        self._lock = threading.Lock()
        self._copy_stream = self._capture_stream = None
        if device.type == "cuda":
            self._copy_stream = torch.cuda.Stream(device)
            self._capture_stream = torch.cuda.Stream(device)

    def __len__(self) -> int:
        return len(self._graphs)

    def run(
        self, name: str, function: GraphFunction, inputs: PackedTensors, variant: Hashable = None
    ) -> list[Any]:
        """Return `function(*inputs.unpack())` on the device, as tensors that the caller owns.

        Args:
            name: identifies `function`, in the cache and in the log.
            variant: any other state that selects what `function` computes.
        """
        if self._copy_stream is None:
            return list(function(*replace(inputs, buffer=inputs.buffer.to(self.device)).unpack()))
        with self._lock, torch.cuda.device(self.device):
            inputs = replace(inputs, buffer=self._upload(inputs.buffer))
            try:
                outputs = self._dispatch((name, (inputs.layout, variant)), function, inputs)
            except torch.OutOfMemoryError:
                if not self._graphs:
                    raise
                outputs = None
            if outputs is None:  # Outside the handler, whose traceback holds the activations.
                self._disable(name, "their memory pool leaves too little for other shapes")
                self._graphs.clear()
                outputs = list(function(*inputs.unpack()))
            self._pending_events.append(torch.cuda.current_stream().record_event())
            return outputs

    def invalidate(self, name: str) -> None:
        """Forget all that is known of a function, because what it computes has changed."""
        self._graphs = {key: graph for key, graph in self._graphs.items() if key[0] != name}
        self._call_counts.pop(name, None)

    def log_eager(self, name: str, reason: str) -> None:
        """Say, once for each reason, why `name` runs eagerly."""
        message = f"{name} runs without CUDA graphs: {reason}."
        if self.captures and message not in self._logged_messages:
            self._logged_messages.add(message)
            logger.warning("%s", message)

    def _disable(self, name: str, reason: str) -> None:
        self._eager_names.add(name)
        self.log_eager(name, reason)

    def _upload(self, buffer: Tensor) -> Tensor:
        """Copy on a stream of its own, so that the copy overlaps the previous call."""
        while len(self._pending_events) >= _MAX_QUEUED_CALLS:
            self._pending_events.popleft().synchronize()
        assert self._copy_stream is not None
        with torch.cuda.stream(self._copy_stream):
            buffer = buffer.to(self.device, non_blocking=True)
        stream = torch.cuda.current_stream()
        stream.wait_stream(self._copy_stream)
        buffer.record_stream(stream)
        return buffer

    def _dispatch(
        self, key: tuple[str, Hashable], function: GraphFunction, inputs: PackedTensors
    ) -> list[Any]:
        if not self.captures:
            return list(function(*inputs.unpack()))
        name = key[0]
        self._call_counts[name] += 1
        if self._call_counts[name] == 2:
            with OperatorRecorder() as recorder:
                outputs = function(*inputs.unpack())
            if recorder.host_operators:
                self._disable(name, f"the operator {recorder.host_operators[0]} needs the host")
            return list(outputs)
        if key not in self._graphs and self._should_capture(key):
            self._capture(key, function, inputs)
        if key not in self._graphs:
            return list(function(*inputs.unpack()))
        graph, outputs = self._graphs[key]
        self._input_buffer[: len(inputs.buffer)].copy_(inputs.buffer)
        graph.replay()
        self.replay_count += 1
        return [None if x is None else x.clone() for x in outputs]

    def _should_capture(self, key: tuple[str, Hashable]) -> bool:
        if len(self._seen_keys) >= _MAX_COUNTED_LAYOUTS:
            self._seen_keys.clear()
        name, is_recurring = key[0], key in self._seen_keys
        self._seen_keys.add(key)
        if name in self._eager_names or self._call_counts[name] < 3 or not is_recurring:
            return False
        if len(self._graphs) >= MAX_GRAPHS:
            self.log_eager(f"{name} at any further shape", f"the cache holds {MAX_GRAPHS} graphs")
            return False
        return True

    def _capture(
        self, key: tuple[str, Hashable], function: GraphFunction, inputs: PackedTensors
    ) -> None:
        if len(inputs.buffer) > len(self._input_buffer):
            # Smaller shapes reuse the blocks of the largest one, but not the other way round.
            self._graphs.clear()
            with torch.inference_mode(False):
                self._input_buffer = torch.empty_like(inputs.buffer)
        if not self._graphs:
            self._pool = torch.cuda.graph_pool_handle()
        static_inputs = replace(inputs, buffer=self._input_buffer).unpack()
        graph = torch.cuda.CUDAGraph()
        # Other threads pin memory and copy results meanwhile, which a global capture forbids.
        context = torch.cuda.graph(graph, self._pool, self._capture_stream, "thread_local")
        try:
            # The outer context restores the stream even if ending the capture raises.
            with torch.cuda.stream(torch.cuda.current_stream()), context:
                outputs = function(*static_inputs)
        except RuntimeError as error:
            self._disable(key[0], f"the capture failed ({str(error).splitlines()[0]})")
        else:
            self._graphs[key] = _Graph(graph, outputs)
