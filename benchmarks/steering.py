"""A layer-by-strength sweep on GPT-2 beside `steering-vectors`, and what an edit costs in time.

Both tools find the positive answer's probability for every question, layer and strength. The
questions are made up here. Exits with status 1 if a target is missed.
"""

import statistics
import sys
import time

import numpy as np
import torch
from steering_vectors import SteeringVector

import unmix
from unmix.inputs.kernels import quick_products, replaced
from unmix.steering.material import Question, Style, built_in
from unmix.steering.trials import Sampling, Trial, Trials

LAYERS, STRENGTHS, RATIO, SLOWER = (1, 3, 5, 6, 8, 10), (-2, -1, 1, 2), 3, 0.05

model = unmix.Model.load("openai-community/gpt2")
style, texts = Style(model, False), built_in("neutral")[:12]
questions = [Question(f"{text} Is that so?\n(A) Yes\n(B) No", "A", "B") for text in texts]
found = {i: unmix.mean_difference(model, texts[:6], texts[6:], f"resid_post.{i}") for i in LAYERS}


def ours(positions):
    edits = [unmix.Add(found[i], s).at(positions) for i in LAYERS for s in STRENGTHS]
    trials = [Trial(edit) for edit in edits]
    with replaced(quick_products(model.module)):
        Trials(style, questions, len(questions), None, Sampling(1, 0, 0)).measure(trials)
    return np.array([trial.effects for trial in trials])


@torch.inference_mode()
def theirs(positions):
    """At its best: all questions in one batch, one pass for both answers, and one row of logits."""
    tokens = model.tokenizer.padded([style.prompt(q) for q in questions], "left")
    batch = {
        "attention_mask": tokens.mask,
        "position_ids": (tokens.mask.cumsum(1) - 1).clamp(min=0),
    }
    letters, found_ = [ids[0] for ids in style.answers(questions[0])], []
    for layer in LAYERS:
        vector = SteeringVector({layer: found[layer].write[0]})
        for strength in STRENGTHS:
            first = -1 if positions == "reply" else 0
            with vector.apply(model.module, multiplier=strength, min_token_index=first):
                logits = model.module(tokens.ids, **batch, logits_to_keep=1, use_cache=False).logits
            found_.append(logits[:, -1, letters].softmax(1)[:, 0].numpy())
    return np.array(found_)


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def generation(*edits):
    start = time.perf_counter()
    with model.edit(*edits) if edits else torch.no_grad():
        assert len(model.continue_ids("The road went on", 48)[0]) == 48
    return time.perf_counter() - start


missed = False
for positions in ("reply", "all"):
    (a, fast), (b, slow) = timed(ours, positions), timed(theirs, positions)
    print(
        f"{positions}: unmix {fast:.1f} s, steering-vectors {slow:.1f} s, {slow / fast:.1f}x "
        f"(target {RATIO}x); probabilities differ by {np.abs(a - b).max():.0e}"
    )
    missed |= slow / fast < RATIO
added = statistics.median(generation(unmix.Add(found[5], 0.1)) / generation() - 1 for _ in range(9))
print(f"One added direction slows generation by {added:.1%} (target under {SLOWER:.0%})")
sys.exit(missed or added > SLOWER)
