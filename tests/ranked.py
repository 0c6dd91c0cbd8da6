"""A program for one rank or several: every recipe's first gradients, results and one survey."""

import sys
from pathlib import Path

from safetensors.torch import save_file

import unmix
from unmix.core import ranks
from unmix.inputs import activations, stream
from unmix.training import adam
from unmix.training.recipes import RECIPES

model, text, out = sys.argv[1:]
# Seven blocks to a group and a short one at the end, so that nothing divides evenly.
activations.BLOCK, stream.GROUP = 1024, 7
step, capture, gradients, captured = adam.Adam.step, stream.Stream._capture, {}, set()


def spy(self, rate, steps_done):
    if not steps_done:
        number = len({name.split()[0] for name in gradients})
        gradients.update({f"{number} {name}": w.grad.clone() for name, w in self.weights.items()})
    step(self, rate, steps_done)


adam.Adam.step = spy
stream.Stream._capture = lambda self, index: (captured.add(index), capture(self, index))
plans = {name: {"recipe": name, "seed": i} for i, name in enumerate(RECIPES)}
plans["auxk"] = {"auxk": True, "width": 2048}
unmix.train_many(model, text, plans, out=out, width=256, l0=4, tokens=20_500, context=32)
unmix.survey(Path(out, "dictionaries/topk"))
with ranks.together():
    save_file(gradients, f"{out}.{ranks.number()}", {"captured": str(sorted(captured))})
