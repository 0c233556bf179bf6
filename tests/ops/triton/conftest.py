"""`run(check, ...)` calls a check from checks.py in Triton's interpreter, and again on a GPU."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

pytest.importorskip("triton")

from tests.ops.triton.checks import NEEDS_GPU
from tests.ops.triton.interpreter import prepare_interpreter


@pytest.fixture(scope="session")
def interpret():
    """Triton reads TRITON_INTERPRET on import, so the interpreter gets a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            process.submit(prepare_interpreter).result()
        yield lambda check, *arguments: process.submit(check, "cpu", *arguments).result()


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=NEEDS_GPU)])
def run(request):
    if request.param == "interpreter":
        return request.getfixturevalue("interpret")
    return lambda check, *arguments: check("cuda", *arguments)
