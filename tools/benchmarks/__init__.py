"""The benchmarks behind `tools/benchmark.py`. Each has `add_arguments` and `run`."""
