"""
Runs a user's function on symbols, to get a formula: a list of operations on single numbers.

Arrays, loops, helpers and all that does not depend on the arguments are gone from it, and its constants stand apart.
So it compiles quickly, vectorises, and needs no new machine code when only its constants change.
A function that cannot be traced goes to Numba as it is written.
"""
