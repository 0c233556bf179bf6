import threading

from hypothesis import given
from hypothesis import strategies as st

from swin_det.utils.concurrency import map_in_threads


@given(st.integers(0, 20), st.integers(1, 4))
def test_results_are_ordered_and_read_ahead_is_bounded(item_count, num_threads):
    consumed, results = [], []
    items = (consumed.append(index) or index for index in range(item_count))
    for result in map_in_threads(lambda index: index**2, items, num_threads):
        results.append(result)
        assert len(consumed) <= len(results) + num_threads
    assert results == [index**2 for index in range(item_count)]


def test_items_run_concurrently():
    barrier = threading.Barrier(3, timeout=30)
    assert sorted(map_in_threads(lambda _: barrier.wait(), range(3), 3)) == [0, 1, 2]
