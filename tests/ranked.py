"""A program for one rank or several: every recipe's first gradients, results and one survey."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from safetensors.torch import save_file

import unmix
from unmix.core import ranks
from unmix.inputs import activations, stream
from unmix.surveys.tally import Tally
from unmix.training import adam, recipe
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
# The second rank starts from other weights, as it might on other hardware.
starting, add = recipe._starting_directions, Tally.add
recipe._starting_directions = lambda *given: starting(*given) + 0.01 * ranks.number()
stream.Stream._capture = lambda self, index: (captured.add(index), capture(self, index))
plans = {name: {"recipe": name, "seed": i} for i, name in enumerate(RECIPES)}
plans["auxk"] = {"auxk": True, "width": 2048}
unmix.train_many(model, text, plans, out=out, width=256, l0=4, tokens=20_500, context=32)
# The survey is stopped once, by a signal to one rank alone.
signal.signal(signal.SIGTERM, signal.default_int_handler)
Tally.add = lambda *given: (add(*given), ranks.leads() or os.kill(os.getpid(), signal.SIGTERM))
with suppress(KeyboardInterrupt, unmix.UnmixError):
    unmix.survey(topk := Path(out, "dictionaries/topk"))
assert len(list(topk.glob("tallies/*"))) == (2 if ranks.launched() > 1 else 0)
Tally.add = add
unmix.survey(topk)
with ranks.together():
    save_file(gradients, f"{out}.{ranks.number()}", {"captured": str(sorted(captured))})
