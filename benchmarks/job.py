"""Wall time and peak memory of one unmix command, run into a new folder.

Usage: python benchmarks/job.py demo | run MODEL --text SRC ... | train ...
Exits with status 1 if the demo misses its targets, which are set for two CPU cores.
"""

import sys
import tempfile

from process import timed

DEMO_MINUTES = {"bfloat16": 5, "float32": 8}
DEMO_GB = 4

with tempfile.TemporaryDirectory() as folder:
    _, seconds, gigabytes = timed("-m", "unmix", *sys.argv[1:], "--out", folder, "--json")
print(f"\n{seconds:.0f} s, peak {gigabytes:.2f} GB")

if sys.argv[1] == "demo":
    from unmix.core.hardware import fast_dtype, pick_device

    minutes = DEMO_MINUTES[str(fast_dtype(pick_device())).removeprefix("torch.")]
    print(f"Targets: {60 * minutes} s and {DEMO_GB} GB")
    sys.exit(seconds > 60 * minutes or gigabytes > DEMO_GB)
