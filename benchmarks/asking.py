"""How fast a language-model judge is asked, when each reply takes 200 ms.

Usage: python benchmarks/asking.py [QUESTIONS]
The tests' server stands in for the services, in this process. Exits with status 1 over the target.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import torch

from unmix.chat.options import ChatOptions
from unmix.core.example import Example
from unmix.judges import load_judge
from unmix.judges.question import Question

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from server import Says, Server

WAIT, CONCURRENCY = 0.2, 32
QUESTIONS, TARGET = 2000, 20  # seconds


def questions(count):
    words = tuple(f" word{i}" for i in range(17))
    feature = tuple(Example(words, tuple(float(i == j) for j in range(17))) for i in range(10))
    return [Question((feature, feature[::-1]), (f"Text number {i}.",)) for i in range(count)]


def seconds(name, url, folder, asked):
    start = time.perf_counter()
    options = ChatOptions(base_url=url, concurrency=CONCURRENCY, price=(0, 0))
    verdicts = load_judge(name, options, Path(folder), torch.device("cpu"))(asked)
    assert all(verdict.choice for verdict in verdicts)
    return time.perf_counter() - start


os.environ["ANTHROPIC_API_KEY"] = os.environ["OPENAI_API_KEY"] = "made-up"
count, slowest = int(sys.argv[1]) if sys.argv[1:] else QUESTIONS, 0
print(f"{count:,} questions; the waiting alone takes {count * WAIT / CONCURRENCY:.1f} s")
for name, path in {"anthropic:m": "", "openai:m": "/v1"}.items():
    with Server(lambda _: Says(wait=WAIT)) as server, tempfile.TemporaryDirectory() as folder:
        first, again = (seconds(name, server.url + path, folder, questions(count)) for _ in "12")
    print(f"{name:12}{first:6.1f} s, and {again:.1f} s again from saved replies")
    slowest = max(slowest, first)
sys.exit(slowest > TARGET * count / QUESTIONS)
