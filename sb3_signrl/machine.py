"""How much of this machine a run may use."""

import os


def n_cores() -> int:
    """The cores that CPU affinity and a container's CPU quota leave this process, and at most NUMBA_NUM_THREADS."""
    import joblib  # Here, so that `signrl --help` does not wait for it.

    cores = joblib.cpu_count()
    cap = os.environ.get("NUMBA_NUM_THREADS", "").strip() or str(cores)
    if not cap.isdecimal() or int(cap) < 1:
        raise ValueError(f"NUMBA_NUM_THREADS is {cap!r}. Set it to a positive whole number, or unset it.")
    return min(cores, int(cap))
