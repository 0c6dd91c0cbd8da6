"""Timing a whole Python process."""

import json
import os
import subprocess
import sys
import tempfile
import time


def timed(*arguments, meanwhile=lambda: None, **options):
    """The JSON that `python ARGUMENTS` prints, its seconds, and its peak memory in GB."""
    with tempfile.TemporaryFile() as output:
        command, start = [sys.executable, *map(str, arguments)], time.perf_counter()
        process = subprocess.Popen(command, stdout=output, **options)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            meanwhile()
            time.sleep(0.01)
        seconds, process.returncode = time.perf_counter() - start, ended[1]
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        unit = 1 if sys.platform == "darwin" else 1024
        return json.load(output), seconds, ended[2].ru_maxrss * unit / 1e9
