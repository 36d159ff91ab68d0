"""What surrounds one `learn`: its budget, callbacks, logs and warm starts."""
