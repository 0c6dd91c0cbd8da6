"""A layer-by-position patching map on GPT-2 beside TransformerLens's, on indirect-object prompts.

The source either has the other person give, so that a third of the positions can differ, or swaps
the first two names, so that nearly all can. Exits with status 1 if the target is missed.
"""

import sys
import time

import numpy as np
import torch
from transformer_lens import patching
from transformer_lens.model_bridge import TransformerBridge

import unmix
from unmix.causal import maps
from unmix.causal.task import Task
from unmix.steering.material import Style

NAME, PAIRS, RATIO = "openai-community/gpt2", 4, 3

model = unmix.Model.load(NAME)
lens = TransformerBridge.boot_transformers(NAME, device=model.device)


def ours(task):
    (found,) = maps.patch_maps(model, task, ["resid_pre"], maps.unpatched(model, task).base)
    return found.mean(2)


@torch.inference_mode()
def theirs(task):
    def difference(logits):
        return -logits[:, -1].gather(1, torch.from_numpy(task.answers)).diff().mean()

    _, cache = lens.run_with_cache(
        torch.tensor(task.sources), names_filter=[f"blocks.{i}.hook_resid_pre" for i in range(12)]
    )
    return patching.get_act_patch_resid_pre(
        lens, torch.tensor(task.bases), cache, difference
    ).numpy()


missed = False
for counterfactual in (False, True):
    task = Task.of(Style(model, False), unmix.ioi(model, PAIRS, counterfactual=counterfactual))
    found, seconds = [], []
    for tool in (ours, theirs):
        start = time.perf_counter()
        found.append(tool(task))
        seconds.append(time.perf_counter() - start)
    print(
        f"{'Names swapped' if counterfactual else 'Other giver'}: unmix {seconds[0]:.1f} s, "
        f"TransformerLens {seconds[1]:.1f} s, {seconds[1] / seconds[0]:.1f}x (target {RATIO}x); "
        f"values differ by {np.abs(found[0] - found[1]).max():.0e}"
    )
    missed |= seconds[1] / seconds[0] < RATIO
sys.exit(missed)
