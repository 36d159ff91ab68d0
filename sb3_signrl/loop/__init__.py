"""
The loop: all that lies between a policy and its plant. It is described once, and saved with the model.

A part that is understood is applied. Any other is refused by name, and never dropped.
"""

from sb3_signrl.loop.record import Loop

__all__ = ["Loop"]
