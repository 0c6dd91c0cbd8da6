"""Self-explanation on GPT-2: how often it names a latent's top token, and what batching saves.

Usage: python benchmarks/selves.py TEXT OUT
The same command continues. Exits with status 1 if the batch misses its target.
"""

import random
import re
import sys
import time

import torch

import unmix
from unmix.core.stats import share
from unmix.explanations.selves import PROMPTS, Prompt, answer
from unmix.studies.folder import RunFolder

SITES = {"early": "resid_pre.2", "middle": "resid_pre.6"}
LATENTS, TOP, TARGET = 100, 3, 5.0


def speed_up(model):
    """The whole sweep with its scoring, against generating at one scale after another."""
    unit, batched, looped = torch.nn.functional.normalize(torch.randn(768), dim=0), 0, 0
    for prompt in (Prompt(model, name) for name in PROMPTS):
        start = time.perf_counter()
        prompt.sweep(unit)
        batched += (middle := time.perf_counter()) - start
        for scale in prompt.scales:
            prompt.complete(scale * unit[None])
        looped += time.perf_counter() - middle
    print(f"Both prompts: {batched:.1f} s batched, {looped:.1f} s looped, {looped / batched:.1f}x")
    return looped / batched


def names(text, tokens):
    """Whether a whole word or mark of the text is one of the tokens, in any letter case."""
    return not tokens.isdisjoint(re.findall(r"\w+|\S", (text or "").lower()))


def measure(run, model):
    survey = unmix.Survey.load(run.path)
    common = [latent for latent in range(survey.width) if len(survey.top(latent)) >= 10]
    chosen = random.Random(0).sample(common, LATENTS)
    if left := [latent for latent in chosen if latent not in run.explained()]:
        unmix.self_explain(run.path, left, model=model)
    found = [*map(run.explained().get, chosen)]
    tops = [{token.strip().lower() for token in survey.fires_on(i)[:TOP]} for i in chosen]
    best = [answer(one.sweeps[0].completions[one.sweeps[0].best]) for one in found]
    print(f"Explained: {share(sum(one.text is not None for one in found), LATENTS):.2f}")
    for title, texts in {
        "explanation": [one.text for one in found],
        "withheld answer": [None if o.text else b for o, b in zip(found, best, strict=True)],
    }.items():
        own = share(sum(map(names, texts, tops)), LATENTS)
        shuffled = share(sum(map(names, texts, tops[1:] + tops[:1])), LATENTS)
        print(f"The {title} names a top token: {own:.2f}; of another latent: {shuffled:.2f}")
    for name in PROMPTS:
        texts = [answer(s.completions[s.best]) for o in found for s in o.sweeps if s.prompt == name]
        own, other = (sum(map(names, texts, order)) for order in (tops, tops[1:] + tops[:1]))
        print(f"Whatever the evidence, '{name}' names one for {own}; another latent's for {other}")
    for one, text, top in zip(found, best, tops, strict=True):
        kind = "withheld" if one.text is None else "named" if names(text, top) else "not named"
        print(f"  {one.latent:5} {kind:10}{one.sweeps[0].prompt:7}{text!r:40} {one.label}")


model = unmix.Model.load("openai-community/gpt2")
met = speed_up(model) >= TARGET
own = {name: {"site": site} for name, site in SITES.items()}
unmix.train_many(model, sys.argv[1], own, out=sys.argv[2], width=4096, l0=32, tokens="300k")
for name, site in SITES.items():
    run = RunFolder(sys.argv[2]).member(name)
    unmix.survey(run.path, model=model)
    print(f"\n{site}")
    measure(run, model)
sys.exit(not met)
