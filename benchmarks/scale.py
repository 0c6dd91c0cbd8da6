"""A very wide dictionary from training to its report, and a corpus beside one ten times as long.

Usage: python benchmarks/scale.py wide|long SRC FOLDER
Exits with status 1 if a target is missed.
"""

import shutil
import sys
import time
from pathlib import Path

from process import timed

MODEL, SITE = "EleutherAI/pythia-70m", "resid_pre.3"
GB, OPEN_SECONDS = 12, 2


def unmix(*arguments):
    return timed("-m", "unmix", *arguments, "--json")


def step(*arguments):
    estimate = ""
    if arguments[0] in ("train", "survey"):
        dry = unmix(*arguments, "--dry-run")[0]
        estimate = f" (--dry-run: {dry['seconds']:.0f} s, {dry['memory'] / 1e9:.1f} GB)"
    found, seconds, peak = unmix(*arguments)
    print(f"{arguments[0]}: {seconds:.0f} s, {peak:.2f} GB{estimate}", flush=True)
    return found, seconds, peak


def opening(report):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.perf_counter()
        page.goto(f"{Path(report).as_uri()}#200000")
        page.wait_for_selector("#feature h1")
        return time.perf_counter() - start


def wide(text, out):
    sizes = "--site", SITE, "--width", 2**18, "--tokens", 50 * 128
    steps = [
        step("train", MODEL, "--text", text, "--out", out, *sizes),
        step("survey", out, "--text", text, "--tokens", "200k"),
        step("eval", out),
        step("report", out),
    ]
    asked, seconds = (
        steps[2][0]["controls"]["sort_nearest"]["questions"],
        opening(steps[3][0]["report"]),
    )
    print(f"{steps[0][0]['settings']['steps']} steps; {asked} nearest-pair questions")
    print(f"A latent's page opens in {seconds:.2f} s")
    return max(peak for *_, peak in steps) <= GB and seconds < OPEN_SECONDS and asked


def long(text, out):
    costs = []
    for tokens in (200_000, 2_000_000):
        folder, size = Path(out, str(tokens)), ("--tokens", tokens)
        options = "--site", "resid_pre.1", "--width", 1024, "--cache-gb", 0, *size
        both = (
            step("train", MODEL, "--text", text, "--out", folder, *options),
            step("survey", folder, *size),
        )
        costs.append((sum(one[1] for one in both), max(one[2] for one in both)))
    longer, larger = (b / a for a, b in zip(*costs, strict=True))
    print(f"Ten times the tokens: {longer:.1f} times the time, {larger:.2f} times the memory")
    return longer < 12 and larger < 1.1


sys.exit(not {"wide": wide, "long": long}[sys.argv[1]](*sys.argv[2:]))
