"""The one simulator: the signal path, integrators, noise, and the settings that are found by trying the plant."""
