"""Controllers, from an observation and a memory to an action. `base.py` is the interface, and each kind is one file."""
