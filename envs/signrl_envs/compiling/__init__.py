"""Snapshots of users' functions, their arithmetic, Numba and its cache."""
