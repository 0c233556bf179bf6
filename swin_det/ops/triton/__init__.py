"""Triton kernels. Each module imports Triton, so the ops import them on first use."""
