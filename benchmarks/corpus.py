"""Time and peak memory of reading, shuffling and tokenising a corpus.

Usage: python benchmarks/corpus.py SRC TOKENS
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

from transformers import AutoTokenizer

from unmix.inputs.corpus import tokenise
from unmix.inputs.sources import Source
from unmix.inputs.tokenizer import Tokenizer


def peak():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


gpt2 = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer = Tokenizer(gpt2, len(gpt2), bos=True, closes=False)
before, start = peak(), time.perf_counter()
with tempfile.TemporaryDirectory() as folder:
    sizes = {"context": 128, "tokens": int(sys.argv[2]), "heldout_tokens": 2**16}
    rows = tokenise(Source(sys.argv[1]), None, tokenizer, Path(folder), key="", **sizes).train.count
seconds = time.perf_counter() - start
print(f"{128 * rows:,} tokens in {seconds:.1f} s; peak memory rose by {peak() - before:.0f} MB")
