"""CPU kernels, which Numba compiles at first use. Import a submodule only if `is_available()`."""

import functools
import logging

from swin_det.ops.cpu.policy import get_policy
from swin_det.ops.torch_private import are_operators_observed

logger = logging.getLogger(__name__)

LANES = 16  # The float32 values in a vector. Kernels take rows of whole vectors.


def is_available() -> bool:
    """Return whether kernels may run. A FLOP counter or a tracer would not see their work."""
    return get_policy().uses_kernels and not are_operators_observed() and _can_compile()


@functools.cache
def _can_compile() -> bool:
    try:
        import numba
    except ImportError as error:  # Numba refuses a NumPy that is newer than itself.
        logger.warning("The backbone runs without its CPU kernels, and so slower: %s", error)
        return False
    return not numba.config.DISABLE_JIT  # type: ignore[attr-defined]
