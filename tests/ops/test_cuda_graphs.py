"""When `GraphCache` captures, replays and gives up: on a GPU, and on a stub of torch's CUDA API."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from swin_det.ops import cuda_graphs
from swin_det.ops.cuda_graphs import GraphCache, PackedTensors

on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


class StubGraph(TorchDispatchMode):
    """Like a CUDA graph, it repeats the recorded operators on the recorded tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        for operator, args, kwargs, result in self.calls:
            result.copy_(operator(*args, **kwargs))


@pytest.fixture(params=["stub", pytest.param("cuda", marks=on_gpu)])
def cache(request, monkeypatch):
    if request.param == "cuda":
        return GraphCache(torch.device("cuda", 0))
    for name in ("device", "stream"):
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    for name in ("current_stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", StubGraph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, *_: graph)
    monkeypatch.setattr(torch.Tensor, "record_stream", mock.Mock(), raising=False)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    cache = GraphCache(torch.device("cpu"))
    cache._copy_stream = mock.Mock()
    return cache


def double(x, _):
    return x * 2, None


def run_calls(cache, sizes, function=double, name="f"):
    """Check every result after the last call, which must not have overwritten any."""
    pairs = []
    for size in sizes:
        x = torch.randn(size)
        packed = PackedTensors.allocate([x, None], lambda n: torch.empty(n, dtype=torch.uint8))
        packed.unpack()[0].copy_(x)
        pairs.append((cache.run(name, function, packed)[0], x * 2))
    assert all(torch.equal(actual.cpu(), expected) for actual, expected in pairs)


def test_a_layout_is_captured_when_it_recurs(cache):
    run_calls(cache, [500, 500, 500, 70, 500, 70, 70, 9])
    assert (len(cache), cache.replay_count) == (2, 4)


def test_a_larger_layout_restarts_the_pool(cache):
    run_calls(cache, [70, 70, 70, 500, 500])
    assert len(cache) == 1
    run_calls(cache, [70, 500])
    assert (len(cache), cache.replay_count) == (2, 4)


def test_the_cache_is_bounded_and_says_so_once(cache, monkeypatch, caplog):
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPHS", 2)
    run_calls(cache, [9, 8, 7, 6] * 3)
    assert (len(cache), cache.replay_count, len(caplog.messages)) == (2, 4, 1)


def test_invalidating_one_function_keeps_the_others(cache):
    for name in "fg":
        run_calls(cache, [9] * 3, name=name)
    cache.invalidate("f")
    assert len(cache) == 1
    cache.invalidate("g")
    run_calls(cache, [9] * 3)
    assert (len(cache), cache.replay_count) == (1, 3)


def test_a_function_that_reads_the_device_stays_eager(cache, caplog):
    run_calls(cache, [9] * 5, lambda x, _: (x[x.isfinite()] * 2,))
    assert len(cache) == 0
    assert caplog.messages == ["f runs without CUDA graphs: the operator index needs the host."]


def test_a_failed_capture_falls_back(cache, caplog):
    calls = []

    def fail_third_call(x, _):
        calls.append(x * 2)
        if len(calls) == 3:
            raise RuntimeError("not capturable")
        return calls[-1:]

    run_calls(cache, [9] * 5, fail_third_call)
    assert caplog.messages == ["f runs without CUDA graphs: the capture failed (not capturable)."]


def test_running_out_of_memory_releases_the_graphs(cache):
    def double_unless_graphs_hold_memory(x, _):
        if len(x) > 9 and len(cache):
            raise torch.OutOfMemoryError
        return (x * 2,)

    run_calls(cache, [9, 9, 9, 10, 9, 9], double_unless_graphs_hold_memory)
    assert (len(cache), cache.replay_count) == (0, 1)
