"""Runs one command, and prints the seconds in its Python call, less any spent loading models.

Usage: python benchmarks/call.py FUNCTION COMMAND ...
"""

import contextlib
import sys
import time

import unmix
from unmix.cli import main

seconds = 0.0


def counted(function, sign):
    def call(*arguments, **options):
        global seconds
        start = time.perf_counter()
        found = function(*arguments, **options)
        seconds += sign * (time.perf_counter() - start)
        return found

    return call


def first_use(*arguments, **options):
    """Imports wait for the call, as they do in the command."""
    function = unmix.__getattr__(sys.argv[1])
    unmix.Model.load = counted(unmix.Model.load, -1)
    return counted(function, 1)(*arguments, **options)


setattr(unmix, sys.argv[1], first_use)
with contextlib.redirect_stdout(sys.stderr):
    main(sys.argv[2:])
print(seconds)
