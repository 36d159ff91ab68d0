"""Measurements, each run as `python -m benchmarks.NAME`. They need the `benchmark` extra and a quiet machine."""
