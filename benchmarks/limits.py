"""Goes just past each limit that the manual states, in a process whose memory is capped.

Usage: python benchmarks/limits.py
Exits with status 1 unless each is refused in time, and for the right reason.
"""

import gzip
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GB, SECONDS, MODEL = 2, 20, "EleutherAI/pythia-31m"
TRAIN, PROBE = "train MODEL --out out --text", "probe MODEL --out out --data"
RUN, STEER = "run MODEL --out out --text some.txt", "steer MODEL --out out --pair a b --words a"


def lines(header, line, count):
    return header + "".join(line.format(i=i, half=i // 4) for i in range(count))


FILES = {
    "some.txt": lambda: lines("", "Line number {i} of a text.\n", 9000),
    "row.jsonl": lambda: '"' + "a" * 2**26 + '"',
    "row.json": lambda: '["' + "a" * 2**27 + '"]',
    "row.csv": lambda: "text\n" + "a" * 2**26,
    "deep.jsonl": lambda: "[" * 10**6,
    "deep.json": lambda: "[" * 10**6 + "]" * 10**6,
    "titles.csv": lambda: "A title\n" * 20 + "text\na\n",
    "pairs.csv": lambda: lines("positive,negative\n", "a {i},b\n", 100_001),
    "long.csv": lambda: "positive,negative\na," + "b" * 1001,
    "labels.csv": lambda: lines("text,label\n", "a {i},0\nb {i},1\n", 1_000_001),
    "classes.csv": lambda: lines("text,label\n", "a {i},{half}\n", 4004),
    "few.csv": lambda: lines("text,label\n", "a {i},0\nb {i},1\n", 15),
    "patch.csv": lambda: lines("base,source,base_answer,source_answer\n", "a {i},b,c,d\n", 100_001),
    "lines.txt": lambda: lines("", "Line {i} has {{}} in it\n", 501),
    "little.txt": lambda: "Too little.",
}
# Each command, and part of the message that it must give.
CASES = {
    f"{TRAIN} row.jsonl": "32 MB",
    f"{TRAIN} row.json": "maximum_object_size",
    f"{TRAIN} row.csv": "32 MB",
    f"{TRAIN} endless.jsonl.gz": "32 MB",
    f"{TRAIN} endless.csv.gz": "32 MB",
    f"{TRAIN} deep.jsonl": "recursion",
    f"{TRAIN} deep.json": "recursion",
    f"{TRAIN} titles.csv": "no column",
    f"{TRAIN} little.txt": "too little",
    f"{RUN} --width 4194305": "4,194,304",
    f"{RUN} --width 4194304": "GB of memory",
    f"{RUN} --tokens 1001B": "1,000,000,000,000",
    f"{RUN} --context 32769": "32,768",
    f"{RUN} --context 4096": "2,048",
    f"{RUN} --questions 1000001": "1,000,000",
    f"{RUN} --concurrency 513": "512",
    f"{RUN} --reply-tokens 65537": "65,536",
    f"{RUN} --pairs pairs.csv": "100,000",
    f"{RUN} --pairs long.csv": "1000 characters",
    "compare MODEL --out out --text some.txt --seeds 100 --l0 1 2 3 4": "2,000",
    f"{PROBE} labels.csv": "2,000,000",
    f"{PROBE} classes.csv": "1,000",
    f"{PROBE} few.csv": "too few",
    f"{STEER} --samples 100001": "100,000",
    f"{STEER} --null 1001": "1,000",
    f"{STEER} --neutral lines.txt": "200",
    "patch MODEL --out out --pairs patch.csv": "100,000",
    "shapes MODEL --out out --words lines.txt": "200",
    "shapes MODEL --out out --words months --frames lines.txt": "500",
    "toy sparsity --out out --features 16385": "16,384",
    "toy recovery --out out --dimensions 4097": "4,096",
    "toy phases --out out --grid 201": "200",
    "pairs a --judge openai:m --dry-run --out out.jsonl --each 11": "to 10",
}


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (GB * 10**9,) * 2)


def refused(command, wanted, folder):
    start, words = time.perf_counter(), shlex.split(command.replace("MODEL", MODEL))
    ended = subprocess.run(
        [sys.executable, "-m", "unmix", *words],
        cwd=folder,
        preexec_fn=cap,
        capture_output=True,
        text=True,
        timeout=10 * SECONDS,
    )
    seconds, said = time.perf_counter() - start, ended.stderr.rpartition("unmix: ")[2]
    met = ended.returncode == 2 and wanted in said and seconds < SECONDS
    print(f"{'ok' if met else 'MISSED':7}{seconds:5.1f} s  {command}", flush=True)
    print(f"{said[-300:]}\n" * (not met), end="")
    return met


with tempfile.TemporaryDirectory() as folder:
    for name, text in FILES.items():
        Path(folder, name).write_text(text())
    letters = gzip.compress(b"a" * 2**26)  # 64 of them unpack to one line of 4 GB
    Path(folder, "endless.jsonl.gz").write_bytes(letters * 64)
    Path(folder, "endless.csv.gz").write_bytes(gzip.compress(b"text\n") + letters * 64)
    results = [refused(*case, folder) for case in CASES.items()]
sys.exit(not all(results))
