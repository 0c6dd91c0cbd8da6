"""Running the same prompts again and again, under one edit after another."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from unmix.core.edits import Edit
from unmix.core.site import Site
from unmix.inputs.endings import NOTHING
from unmix.inputs.model import Model
from unmix.inputs.tokenizer import Tokens

MEAN = -1  # in place of a second answer: the mean of all the logits


class Passes:
    """One batch of prompts, padded so that their ends line up, with two `answers` for each.

    A pass skips the blocks below the `sites`. With a `tail`, it reads only that many last tokens.
    `at` has the unedited activations at the sites.
    """

    def __init__(
        self,
        model: Model,
        prompts: Sequence[Sequence[int]],
        answers: np.ndarray,
        sites: Sequence[Site],
        tail: int | None = None,
    ) -> None:
        self.model, self.answers = model, torch.as_tensor(answers, device=model.device)
        self.tokens = model.tokenize(model.tokenizer.padded(prompts, "left"))
        if tail and model.sites.family and min(map(len, prompts)) > tail:
            earlier = model.tokenizer.padded([prompt[:-tail] for prompt in prompts], "left")
            self.tokens = replace(
                model.tokenize(model.tokenizer.padded([p[-tail:] for p in prompts], "left")),
                past=model.remember(earlier, range(len(prompts))),
                prompt=torch.tensor([[len(prompt)] for prompt in prompts]),
            )
        entries = [Site("resid_pre", block) for block in set(map(self._block, sites)) if block > 0]
        wanted = list(dict.fromkeys([*sites, *entries]))
        self.at = dict(zip(wanted, model.capture(self.tokens, wanted), strict=True))

    def _block(self, site: Site) -> int:
        return min(site.needs_block, len(self.model.sites.blocks) - 1)

    def logits(
        self,
        edit: Edit = NOTHING,
        site: Site | None = None,
        rows: Tensor | None = None,
        grad: bool = False,
    ) -> Tensor:
        """[prompt, vocabulary] for the next token, under an edit that starts at `site`.

        `rows` picks prompts, any number of times each. It does not go with a tail.
        """
        tokens, resume = self.tokens, None
        if site and (block := self._block(site)) > 0:
            entering = self.at[Site("resid_pre", block)]
            resume = block, entering if rows is None else entering[rows]
        if rows is not None:
            tokens = Tokens(tokens.ids[rows], tokens.mask[rows], tokens.content[rows])
        last = torch.zeros_like(tokens.mask)
        last[:, -1] = True
        with self.model.edit(edit):
            return self.model.logits(tokens, resume=resume, only=last, grad=grad)

    def differences(
        self,
        edit: Edit = NOTHING,
        site: Site | None = None,
        rows: Tensor | None = None,
        grad: bool = False,
    ) -> Tensor:
        """The first answer's logit less the second's."""
        logits = self.logits(edit, site, rows, grad)
        answers = self.answers if rows is None else self.answers[rows]
        first, second = logits.gather(1, answers.clamp(min=0)).T
        return first - second.where(answers[:, 1] != MEAN, logits.mean(1))


def chunks(model: Model, prompts: Sequence[Sequence[int]], most: int = 128) -> Iterator[slice]:
    """Runs of prompts that make a batch."""
    tokens = 2048 if model.device.type == "cpu" else 8192
    size = max(1, min(most, tokens // max(map(len, prompts))))
    return (slice(start, start + size) for start in range(0, len(prompts), size))
