"""Every command and its Python call, on a small input and on one ten times as large.

Usage: python benchmarks/commands.py [--model MODEL] [--folder FOLDER] [--only NAME ...]
The text is the docstrings of installed libraries. No setting was chosen on it, or on the model.
Exits with status 1 if a call grows much faster than its input, or `--help` is slow.
"""

import argparse
import csv
import itertools
import json
import random
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

from process import timed

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from server import Says, Server

HELP_SECONDS, GROWTH = 0.3, 12
# Each case's Python function, its command, and the small size of what grows. In a command, N is
# that size and FILE.N has N rows. A case may use the folders of those before it.
CASES = {
    "train": ("train", "train MODEL --text docs.jsonl --width 1024 --tokens N", "100000 tokens"),
    "survey": ("survey", "survey train --tokens N", "100000 tokens"),
    "eval": ("evaluate", "eval train --questions N", "200 questions"),
    "run": (
        "run",
        "run MODEL --text docs.jsonl --tokens 200k --questions 100 --width N",
        "1024 latents",
    ),
    "report": ("report", "report run", "1024 latents"),
    "explain": ("explain", "explain run", "1024 latents"),
    "explain --self": ("self_explain", "explain run NUMBERS --self", "2 latents"),
    "features": ("features", "features run WORDS", "30 words"),
    "pairs": ("write_pairs", "pairs concepts.N --judge openai:m --base-url URL", "100 concepts"),
    "compare": (
        "compare",
        "compare MODEL --text docs.jsonl --recipe topk jumprelu --l0 16 --width 1024 "
        "--questions 100 --skip sanity untrained --tokens N",
        "30000 tokens",
    ),
    "probe": ("probe", "probe MODEL --data labelled.N", "400 texts"),
    "monitor": ("monitor", "monitor probe --rate 0.1 --data others.N", "400 texts"),
    "monitor --score": ("scan", "monitor probe --score others.N", "400 texts"),
    "monitor --per-token": (
        "monitor",
        "monitor probe --rate 0.1 --data others.N --per-token --out watching",
        "400 texts",
    ),
    "monitor --prompt": ("watch", "monitor watching --prompt A --max-new-tokens N", "30 tokens"),
    "steer": (
        "steer",
        "steer MODEL --data labelled.400 --words tensor* torch --samples N",
        "32 samples",
    ),
    "generate": ("generate", "generate MODEL A --edit steer --samples N", "16 samples"),
    "patch": ("patch", "patch MODEL --pairs copies.N --examples N", "8 pairs"),
    "patch --das": (
        "patch",
        "patch MODEL --pairs copies.N --das 1 --site resid_post.3",
        "64 pairs",
    ),
    "attribute": ("attribute", "attribute run --pairs copies.N", "25 pairs"),
    "audit": ("audit", "audit MODEL --data labelled.N --dictionary train", "400 texts"),
    "toy sparsity": ("toy", "toy sparsity --features N", "5 features"),
    "toy recovery": ("toy", "toy recovery --recipe topk l1 --tokens N", "100000 samples"),
    "shapes --words": ("shapes", "shapes MODEL --words words.N", "10 words"),
    "shapes --dictionary": ("shapes", "shapes MODEL --dictionary run", "1024 latents"),
    "export saelens": ("export", "export run --format saelens --out saelens", "1024 latents"),
    "export parquet": ("export", "export run --format parquet --out parquet", "1024 latents"),
    "import": ("import_", "import saelens --model MODEL", "1024 latents"),
}
WRITES = {"train", "run", "compare", "probe", "steer", "import", "pairs"}


def docstrings(package):
    files = Path(find_spec(package).origin).parent.rglob("*.py")
    found = (re.findall(r'"""(\w.+?)"""', file.read_text("utf-8"), re.DOTALL) for file in files)
    return sorted(set(itertools.chain.from_iterable(found)))


def material(folder):
    """Writes docs.jsonl, and returns the rows of each kind of table, header first."""
    sides, chance = [docstrings("scipy"), docstrings("torch")], random.Random(0)
    with (folder / "docs.jsonl").open("w") as file:
        file.writelines(
            json.dumps(" ".join(text.split())) + "\n" for side in sides for text in side
        )
    starts = {
        " ".join(text.split("\n\n")[0].split()[:30]): label
        for label, side in enumerate(sides)
        for text in side
    }
    labelled = chance.sample(list(starts.items()), len(starts))
    words = list(dict.fromkeys(re.findall(r" ([a-z]{5})(?= )", " ".join(starts))))[:200]
    copy = "One {0}, two {0}, three {0}, four {0}. Number {1}: five".format
    copies = [
        (copy(a, i), copy(b, i), a, b) for i in range(640) for a, b in [chance.sample(words, 2)]
    ]
    return {
        "labelled": [("text", "label"), *labelled],
        "others": [("text", "label"), *labelled[::-1]],
        "concepts": [["concept"], *([text] for text in starts)],
        "words": [["word"], *([word] for word in words)],
        "copies": [("base", "source", "base_answer", "source_answer"), *copies],
    }


def spelled(command, size, tables, folder, **names):
    """The command's arguments, after writing the tables that it names."""
    text = [row[0] for row in itertools.islice(tables["words"][1:] * 2, size)]
    names |= {"N": size, "WORDS": " ".join(text)}
    for word in shlex.split(command.replace("NUMBERS", " ".join(map(str, range(size)[:100])))):
        if (kind := word.split(".")[0]) in tables:
            rows = int(word.split(".")[1].replace("N", str(size)))
            with (folder / (word := f"{kind}-{rows}.csv")).open("w", encoding="utf-8") as file:
                csv.writer(file).writerows(tables[kind][: rows + 1])
        yield names.get(word, word)


def help_seconds():
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "unmix", "--help"], check=True, capture_output=True)
    return time.perf_counter() - start


def main(model, home, only, url):
    tables, met = material(home), True
    print(
        "| Command | Small input | Whole command, s | Its Python call, s | Peak, GB |\n|-|-|-|-|-|"
    )
    for name in only:
        function, command, small = CASES[name]
        (size, unit), costs = small.split(), []
        if name in WRITES:
            command += f" --out {name}" + ".jsonl" * (name == "pairs")
        for times in (1, 10):
            (folder := home / f"x{times}").mkdir(exist_ok=True)
            shutil.copy(home / "docs.jsonl", folder)
            given = spelled(command, int(size) * times, tables, folder, MODEL=model, URL=url)
            with (home / "log").open("a") as log:
                script = Path(__file__).resolve().with_name("call.py")
                costs.append(timed(script, function, *given, cwd=folder, stderr=log))
        call, whole, memory = (f"{a:.1f} → {b:.1f}" for a, b in zip(*costs, strict=True))
        print(f"| `{name}` | {int(size):,} {unit} | {whole} | {call} | {memory} |", flush=True)
        met &= costs[1][0] < GROWTH * max(1, costs[0][0])
    seconds = statistics.median(help_seconds() for _ in range(9))
    print(f"\n--help takes {seconds:.2f} s (target {HELP_SECONDS})")
    return met and seconds < HELP_SECONDS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-31m")
    parser.add_argument("--folder", type=Path, help="to keep the runs, and the commands' log")
    parser.add_argument("--only", nargs="+", default=list(CASES), choices=CASES)
    options = parser.parse_args()
    pair = Says("WITH: It is a warm day.\nWITHOUT: It is a cold day.")
    with Server(lambda _: pair) as server, tempfile.TemporaryDirectory() as scratch:
        (home := options.folder or Path(scratch)).mkdir(parents=True, exist_ok=True)
        sys.exit(not main(options.model, home, options.only, server.url + "/v1"))
