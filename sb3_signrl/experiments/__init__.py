"""Whole jobs: a training run in a folder, a comparison of algorithms, and the reproduction of each paper."""
