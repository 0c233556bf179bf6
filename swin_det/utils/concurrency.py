"""An ordered, lazy `map` over a thread pool, and lazy batching."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import chain, groupby, islice, repeat, takewhile
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], num_threads: int
) -> Generator[Result, None, None]:
    """Yield `function(item)` in order, with at most `num_threads` further items in flight.

    `items` is advanced on the calling thread. Unlike `Executor.map`, this does not consume it
    up front, so memory stays bounded.
    """
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(num_threads) as executor:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > num_threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def prefetch_in_thread(items: Iterable[Item]) -> Iterator[Item]:
    """Yield `items`, which another thread advances one item ahead."""
    iterator = iter(items)
    with closing(map_in_threads(lambda _: list(islice(iterator, 1)), repeat(None), 1)) as chunks:
        yield from chain.from_iterable(takewhile(bool, chunks))


def iter_batches(
    items: Iterable[Item], max_size: int, key: Callable[[Item], object] = lambda item: None
) -> Iterator[list[Item]]:
    """Yield runs of at most `max_size` consecutive items with equal keys."""
    for _, group in groupby(items, key):
        while batch := list(islice(group, max_size)):
            yield batch
