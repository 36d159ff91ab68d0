"""Every speed figure, as Markdown tables: `python -m benchmarks.speed [compiled] [gymnasium_envs] [interfaces]`."""

import importlib
import sys
import warnings

if __name__ == "__main__":
    warnings.filterwarnings("ignore", "A generation takes")
    for section in sys.argv[1:] or ("compiled", "interfaces", "gymnasium_envs"):
        importlib.import_module(f"benchmarks.{section}").main()
