"""The kernels against the reference reference: outputs and every gradient."""

import random

import pytest
import torch

from tests.ops.triton import accesses, checks
from tests.ops.triton.checks import CASES, LARGE_CASES, SMALL, Case

# In float16 a window of 7 fits one tile; in float32 it spans two. Both families of kernels run.
DTYPES = [torch.float32, torch.float16]

versions = pytest.mark.parametrize("version", [1, 2], ids="V{}".format)
dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def random_case(seed):
    draw = random.Random(seed).randint
    window = draw(2, 6)
    size = draw(2, 2 * window), draw(2, 2 * window)
    return Case(window, draw(0, window - 1), *size, draw(1, 2), draw(1, 2))


@dtypes
@versions
@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_reference(run, case, version, dtype):
    run(checks.matches_reference, case, version, dtype)


@pytest.mark.parametrize(("case", "version"), [(LARGE_CASES[2], 1), (LARGE_CASES[3], 2)], ids=str)
def test_large_windows_match_reference(run, case, version):
    run(checks.matches_reference, case, version, torch.float16)


@pytest.mark.slow
@dtypes
@versions
@pytest.mark.parametrize("case", LARGE_CASES, ids=str)
def test_every_large_window_matches_reference(run, case, version, dtype):
    run(checks.matches_reference, case, version, dtype)


@pytest.mark.parametrize("seed", range(4))
def test_random_geometry_matches_reference(run, seed):
    run(checks.matches_reference, random_case(seed), 1 + seed % 2, DTYPES[seed // 2])


@dtypes
@pytest.mark.parametrize(
    "check",
    [
        checks.mask_is_finite,
        checks.sharpest_cosine,
        checks.zero_vectors_get_no_gradient,
        checks.layout_does_not_matter,
        checks.runs_in_deterministic_mode,
        checks.takes_an_empty_batch,
    ],
)
def test_edge_cases(run, check, dtype):
    run(check, SMALL, dtype)


def test_tiny_norms_are_clamped(run):
    run(checks.norms_are_clamped, SMALL)


@dtypes
def test_grouping_does_not_matter(run, dtype):
    run(checks.grouping_does_not_matter, SMALL._replace(batch=2), dtype)


def test_reaches_beyond_32_bit_offsets(run):
    run(checks.reaches_beyond_32_bit_offsets)


@dtypes
@pytest.mark.parametrize("window", [3, 7])
def test_stays_in_bounds_and_writes_once(interpret, window, dtype):
    case = Case(window, shift=2, height=4, width=3, batch=2, heads=2)
    interpret(accesses.stays_in_bounds_and_writes_once, case, 2, dtype)
