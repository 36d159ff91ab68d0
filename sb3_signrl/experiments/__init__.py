"""Whole jobs: a training run in a folder, a comparison of algorithms, and the reproduction of each paper."""

FRESH_SEED = 2**31
"""SIGNRL trains on seeds below this, so episodes from here on are ones that it has never met."""
