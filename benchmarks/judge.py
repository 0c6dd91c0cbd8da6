"""Score the local judge on calibration questions with known answers.

Usage: python benchmarks/judge.py questions.jsonl.gz
"""

import gzip
import json
import sys
import time
from collections import defaultdict

from unmix.core.example import Example
from unmix.core.hardware import pick_device
from unmix.core.stats import share
from unmix.judges.local import LocalJudge
from unmix.judges.question import Question


def question(row):
    features = tuple(
        tuple(Example(tuple(e["tokens"]), tuple(e["activations"])) for e in feature)
        for feature in row["features"]
    )
    return Question(features, tuple(row.get("prompts") or [row["query"]]))


def accuracies(path):
    with gzip.open(path) as file:
        rows = [json.loads(line) for line in file]
    verdicts = LocalJudge(pick_device())([question(row) for row in rows])
    right = defaultdict(list)
    for row, verdict in zip(rows, verdicts, strict=True):
        right[row["task"], row["dictionary"]].append(verdict.choice == row["answer"])
    return {key: share(sum(found), len(found)) for key, found in sorted(right.items())}


if __name__ == "__main__":
    start = time.perf_counter()
    for (task, dictionary), accuracy in accuracies(sys.argv[1]).items():
        print(f"{task:14}{dictionary:12}{accuracy:.2f}  n={accuracy.n}")
    print(f"{time.perf_counter() - start:.0f} s")
