"""`unmix probe` on GPT-2 beside the usual script, each as a whole process, on the same split.

Usage: python benchmarks/probes.py TABLE | TRAIN.conllu DEV.conllu TEST.conllu
On words the usual script takes hours. It is timed on every eighth batch and on one middle layer,
and scaled up. Exits with status 1 if unmix misses a target.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from process import timed

import unmix
from unmix.inputs.label_files import Columns, read_all
from unmix.inputs.pooling import Encoded, Spool, View
from unmix.probes.control import control_task
from unmix.probes.split import Split

MODEL, RATIO, GB, EVERY, LAYER = "openai-community/gpt2", 3, 6, 8, 6


def main(files, folder):
    parts = [read_all(files[i : i + 1], Columns()) for i in range(3)]
    split, model, kept = Split.of(parts, 0), unmix.Model.load(MODEL), folder / "kept"
    encoded, control = Encoded.of(model, split.data, None), control_task(split, None, 0)[1]
    cache, words = folder / "probe/cache/model", bool(split.data.words)

    def keep_activations():
        if words and (cache / "index.safetensors").exists() and not kept.exists():
            kept.mkdir()
            for file in cache.iterdir():
                (kept / file.name).hardlink_to(file)

    flags = [x for pair in zip(["--data", "--validation", "--heldout"], files) for x in pair]  # noqa: B905
    command = "-m", "unmix", "probe", MODEL, *flags, "--out", folder / "probe", "--json"
    found, ours, memory = timed(*command, meanwhile=keep_activations)
    print(
        f"unmix: {ours:.0f} s, {memory:.1f} GB; {found['accuracy']['value']:.4f} at {found['site']}"
    )

    views, saved = [View(site, "last") for site in model.sites.layers()], {}
    best = [str(view.site) for view in views].index(found["site"])
    if words:
        everything = [np.arange(len(split.data.labels))]
        (x,) = Spool(kept, model, encoded, views).read(views[LAYER], everything, "cpu")
        np.save(saved.setdefault(LAYER, str(folder / "layer.npy")), x.numpy())
    job = {
        "model": MODEL,
        "texts": split.data.texts,
        "last_tokens": [items[:, 1].tolist() for items in encoded.items],
        "items": [side.tolist() for side in split.items],
        "y": [side.tolist() for side in split.y],
        "control": control and [side.tolist() for side in control],
        "every": EVERY if words else 1,
        "max_iter": 1000,
        "saved": saved,
    }
    (folder / "job.json").write_text(json.dumps(job))
    theirs, usual, its_memory = timed(
        Path(__file__).with_name("usual_probe.py"), folder / "job.json"
    )
    capture, fits = theirs["capture"], sum(sum(f["seconds"]) for f in theirs["fits"].values())
    if words:
        print("One layer's fits, by C and then the control:", theirs["fits"])
        usual += capture * (EVERY - 1) + fits * (len(views) - 1)
        capture, fits = capture * EVERY, fits * len(views)
    else:
        print(f"Its peak is {its_memory:.1f} GB.")
    print(f"usual: {usual:.0f} s, of which {capture:.0f} capture and {fits:.0f} fit")
    start = timed("-c", f"import unmix; unmix.probe; unmix.Model.load('{MODEL}'); print(0)")[1]
    print(f"Without imports and loading, {ours - start:.0f} s against {capture + fits:.0f} s")
    print(f"{usual / ours:.1f}x (target {RATIO}x, under {GB} GB)")

    # `transformers` gives the last layer only after the final norm, so it does not compare.
    scores = [(list(map(str, model.sites.layers())).index(s["site"]), s) for s in found["by_site"]]
    gaps = [
        abs(score["accuracy"]["value"] - fit["accuracy"][round(4 - np.log10(score["strength"]))])
        for layer, score in scores + [(best, score) for score in found["by_strength"]]
        if layer < len(views) - 1 and (fit := theirs["fits"].get(str(layer)))
    ]
    print(f"Of {len(gaps)} fits in common, test accuracy differs by {max(gaps):.4f} at most")
    return usual / ours < RATIO or memory > GB


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".", prefix=".probes-") as scratch:
        sys.exit(main(sys.argv[1:], Path(scratch)))
