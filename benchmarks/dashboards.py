"""The survey and feature pages of 4,096 latents, beside SAEDashboard's on the same tokens.

Usage: python benchmarks/dashboards.py PYTHON, where PYTHON has requirements/dashboard.txt.
Both times include loading the model, and neither imports. Exits with status 1 below the target.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import unmix
from unmix.inputs.corpus import Corpus
from unmix.studies.demo import demo_text

MODEL, TOKENS, LEAD = "EleutherAI/pythia-70m", 2**17, 10

with tempfile.TemporaryDirectory() as scratch:
    run, sizes = Path(scratch, "run"), {"width": 4096, "tokens": TOKENS, "cache_gb": 0}
    unmix.train(MODEL, demo_text(), out=run, site="resid_pre.3", device="cpu", **sizes)
    start = time.perf_counter()
    unmix.survey(run, device="cpu")
    surveyed = time.perf_counter()
    unmix.report(run)
    ours, pages = time.perf_counter() - start, time.perf_counter() - surveyed

    rows = Corpus.open(run / "tokens").train
    np.save(Path(scratch, "tokens.npy"), rows.take(list(range(rows.count)))[0].numpy())
    unmix.export(run, format="saelens", out=Path(scratch, "sae"))
    command = [sys.argv[1], Path(__file__).with_name("dashboard_peer.py"), scratch]
    theirs = float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()[-1])

print(f"unmix {ours:.0f} s, of which pages {pages:.0f} s; SAEDashboard {theirs:.0f} s")
print(f"{theirs / ours:.1f} times as fast (target {LEAD})")
sys.exit(theirs < LEAD * ours)
