"""The script that people write today: `transformers` in file order, then scikit-learn.

`probes.py` runs it on a job file that holds the texts, the split and the control labels.
"""

import json
import sys
import time

import numpy as np
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits
from transformers import AutoModel, AutoTokenizer

CS = (1e-4, 1e-3, 1e-2, 0.1, 1)


def capture(name, texts, last_tokens, every):
    """Each layer at the given tokens of each text, and the mean of its input embeddings."""
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()
    tokenizer.pad_token, found, start = tokenizer.eos_token, [], time.perf_counter()
    for i in range(0, len(texts), 32 * every):
        batch = [tokenizer.bos_token + text for text in texts[i : i + 32]]
        batch = tokenizer(batch, padding=True, return_tensors="pt")
        with torch.inference_mode():
            layers = torch.stack(model(**batch, output_hidden_states=True).hidden_states)
            table = model.get_input_embeddings()(batch.input_ids)
        for row, ends in enumerate(last_tokens[i : i + 32]):
            means = [table[row, a + 1 : b + 1].mean(0) for a, b in zip([0, *ends], ends)]  # noqa: B905
            found.append(torch.cat([layers[:, row, ends], torch.stack(means)[None]]).numpy())
    return np.concatenate(found, 1), time.perf_counter() - start


def fit(x, job, controlled):
    """Test accuracy at each C, and the seconds for each fit; the last is the control's."""
    x = StandardScaler().fit(x[job["items"][0]]).transform(x)
    x, seconds = [x[items] for items in job["items"]], []

    def scores(y, c):
        start = time.perf_counter()
        fitted = LogisticRegression(C=c, max_iter=job["max_iter"]).fit(x[0], y[0])
        seconds.append(time.perf_counter() - start)
        return fitted.score(x[1], y[1]), fitted.score(x[2], y[2])

    found = {c: scores(job["y"], c) for c in CS}
    if controlled and job["control"]:
        scores(job["control"], max(found, key=lambda c: found[c][0]))
    return {"accuracy": [test for _, test in found.values()], "seconds": seconds}


with open(sys.argv[1]) as file:  # noqa: PTH123
    job = json.load(file)
layers, seconds = capture(job["model"], job["texts"], job["last_tokens"], job["every"])
with threadpool_limits(1):
    if job["saved"]:  # a sample of the layers, captured elsewhere
        del layers
        fits = {layer: fit(np.load(path), job, True) for layer, path in job["saved"].items()}
    else:
        fits = {i: fit(x, job, i < len(layers) - 1) for i, x in enumerate(layers)}
        train = [job["texts"][i] for i in job["items"][0]]
        grams = TfidfVectorizer(ngram_range=(1, 2)).fit_transform(train)
        LogisticRegression().fit(grams, job["y"][0])
print(json.dumps({"capture": seconds, "fits": fits}))
