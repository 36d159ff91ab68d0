"""Shared by the speed benchmarks."""

import statistics
import time


def seconds(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def side_by_side(contenders, rounds):
    """The median of what each contender returns. They take turns, so a slow spell of the machine hits all alike."""
    results = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            time.sleep(0.05)  # The last contender's threads may still be spinning.
            results[name].append(measure())
    return {name: statistics.median(values) for name, values in results.items()}


def learning_rate(model, steps=None, **kwargs):
    """Steps per second of one `learn`."""
    elapsed = seconds(lambda: model.learn(steps, **kwargs))
    return model.num_timesteps / elapsed


def table(*header):
    """Prints a Markdown header, and returns a function that prints a row."""

    def row(*cells):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)

    print()
    row(*header)
    row(*["---"] * len(header))
    return row
