"""How likely given endings of prompts are, under one edit after another.

Nothing that an edit leaves alone is computed twice: neither the blocks below it, nor, if it
starts at the reply, the prompts.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from unmix.core.edits import At, Edit, ForRows, Together
from unmix.core.site import Site
from unmix.inputs.model import Model
from unmix.inputs.tokenizer import Tokens

Ids = Sequence[int]  # as the model reads them: a prompt's include its BOS
NOTHING = Together([])
WORTH_SHARING = 8  # tokens at the start of every prompt


class Endings:
    """One batch. `rows` are the endings that it holds; `owners` says whose each token is."""

    def __init__(
        self, model: Model, rows: list[int], pairs: Sequence[tuple[Ids, Ids]], remember: bool
    ) -> None:
        self.model, self.rows, self._entering = model, rows, dict[int, Tensor]()
        # An ending's last token is never read, so those that differ only there share a row.
        inputs = [(tuple(pairs[row][0]), tuple(pairs[row][1][:-1])) for row in rows]
        numbers = {one: i for i, one in enumerate(dict.fromkeys(inputs))}
        (prompts, read), endings = zip(*numbers, strict=True), [pairs[row][1] for row in rows]
        remember = remember and min(map(len, prompts)) > 1
        heads = [prompt[-1:] for prompt in prompts] if remember else prompts
        whole = [[*head, *more] for head, more in zip(heads, read, strict=True)]
        tokens = model.tokenize(model.tokenizer.padded(whole, "right"))
        self.tokens = replace(tokens, prompt=torch.tensor([[len(prompt)] for prompt in prompts]))
        if remember:
            distinct = list(dict.fromkeys(tuple(prompt[:-1]) for prompt in prompts))
            which = [distinct.index(tuple(prompt[:-1])) for prompt in prompts]
            before = _begun(model, distinct, {0: NOTHING}, 1 + max(map(len, endings)))
            self.tokens = replace(self.tokens, past=model.remember(before, which))
        first = tokens.ids.new_tensor([[len(head) - 1] for head in heads])
        self.scored = tokens.mask & (tokens.mask.cumsum(1) > first)
        starts = np.cumsum([0, *(len(more) + 1 for more in read)])
        self._places = [i for one in inputs for i in range(*starts[numbers[one] :][:2])]
        self.targets = tokens.ids.new_tensor([token for ending in endings for token in ending])
        self.owners = np.repeat(rows, [len(ending) for ending in endings])

    def prepare(self, edits: Sequence[Edit]) -> None:
        """Keep the stream where these edits will resume, from one pass."""
        if layers := sorted({self._first_block(edit) for edit in edits} - {0, *self._entering}):
            found = self.model.capture(self.tokens, [Site("resid_pre", i) for i in layers])
            self._entering |= dict(zip(layers, found, strict=True))

    def log_probabilities(self, edit: Edit = NOTHING) -> Tensor:
        """[token, vocabulary], for each token of each ending."""
        layer = self._first_block(edit)
        resume = (layer, self._entering[layer]) if layer in self._entering else None
        with self.model.edit(edit):
            found = self.model.logits(self.tokens, resume=resume, only=self.scored)
        torch.log_softmax(found, 1, out=found)  # a second array would take longer to page in
        return found if len(found) == len(self._places) else found[self._places]

    def losses(self, edit: Edit = NOTHING) -> np.ndarray:
        """Each token's cross-entropy."""
        return -self.log_probabilities(edit).gather(1, self.targets[:, None])[:, 0].cpu().numpy()

    def _first_block(self, edit: Edit) -> int:
        sites = self.model.sites
        parts = edit.parts(sites.writers)
        blocks = [self.model.site(part.reads or part.where).needs_block for part in parts]
        if any(part.reads for part in parts):
            blocks = [block - 1 for block in blocks]
        return max(0, min(*blocks, len(sites.blocks) - 1)) if blocks else 0


def batches(
    model: Model, pairs: Sequence[tuple[Ids, Ids]], edits: Sequence[Edit]
) -> Iterator[Endings]:
    """The (prompt, ending) pairs with an ending, in batches prepared for edits like these."""
    parts = Together(list(edits)).parts(model.sites.writers)
    remember = bool(model.sites.family) and all(
        isinstance(part, At) and part.positions == "reply" for part in parts
    )
    lengths = [(len(prompt), len(ending)) for prompt, ending in pairs]
    # Remembering pays if the prompts, or their beginning, would be read more than once.
    asked = [tuple(prompt) for prompt, _ in pairs]
    remember &= len(edits) > 1 or len(set(asked)) < len(asked) or _common(asked) >= WORTH_SHARING
    order = sorted(range(len(pairs)), key=lambda i: (-lengths[i][0], pairs[i][0]))
    order = [i for i in order if lengths[i][1]]
    budget = 1024 if model.device.type == "cpu" else 4096
    while order:
        prompts, endings = np.maximum.accumulate([lengths[i] for i in order[:budget]]).T
        each = np.maximum(endings, prompts / 8) if remember else (prompts + endings) / 2
        size = max(1, int((each * np.arange(1, len(each) + 1) <= budget).sum()))
        batch, order = Endings(model, order[:size], pairs, remember), order[size:]
        if len(edits) > 1:
            batch.prepare(edits)
        yield batch


def summed_losses(
    model: Model,
    pairs: Sequence[tuple[Ids, Ids]],
    edits: Sequence[Edit],
    advance: Callable[[float], None] = lambda _: None,
) -> np.ndarray:
    """[edit, pair]: minus the log-probability of each whole ending."""
    found = np.zeros((len(edits), len(pairs)))
    for batch in batches(model, pairs, edits):
        for row, edit in zip(found, edits, strict=True):
            np.add.at(row, batch.owners, batch.losses(edit))
            advance(len(batch.rows))
    return found


def continued(
    model: Model,
    jobs: Sequence[tuple[Edit, Ids, int]],
    max_new_tokens: int,
    temperature: float,
    seed: int,
    share: bool = False,
) -> Iterator[list[int]]:
    """New tokens for each (edit, prompt, stream). Different edits share a batch.

    `share` reads what the prompts all begin with only once. It is for edits that treat that part
    alike in every prompt, unlike those at numbered positions.
    """
    longest = max(len(prompt) for _, prompt, _ in jobs) + max_new_tokens
    size = max(1, min(256, (2**13 if model.device.type == "cpu" else 2**15) // longest))
    for numbers in np.array_split(range(len(jobs)), -(-len(jobs) // size)):
        edits, prompts, streams = zip(*(jobs[i] for i in numbers), strict=True)
        blocks = {i: edit for i, edit in enumerate(edits) if not i or edit is not edits[i - 1]}
        tokens = model.tokenizer.padded(prompts, "left")
        if share:
            tokens = _begun(model, prompts, blocks, max_new_tokens)
        with model.edit(
            *map(ForRows, blocks.values(), map(slice, blocks, [*blocks, len(edits)][1:]))
        ):
            found = model.continue_ids(tokens, max_new_tokens, temperature, seed, streams=streams)
        yield from found


def _begun(model: Model, prompts: Sequence[Ids], edits: dict[int, Edit], more: int) -> Tokens:
    """Left-padded prompts, of which a common beginning is already read, once for each edit.

    `edits` are by the first row that each is for. `more` tokens will follow.
    """
    common, longest = _common(prompts), max(map(len, prompts))
    if common < WORTH_SHARING or not model.can_branch(longest + more):
        return model.tokenizer.padded(prompts, "left")
    beginning = model.tokenizer.padded([prompts[0][:common]] * len(edits), "left")
    beginning = replace(beginning, prompt=torch.full((len(edits), 1), longest))
    which = np.searchsorted(list(edits), range(len(prompts)), "right") - 1
    with model.edit(*(ForRows(edit, slice(i, i + 1)) for i, edit in enumerate(edits.values()))):
        past = model.remember(beginning, which.tolist())
    rest = model.tokenizer.padded([prompt[common:] for prompt in prompts], "left")
    return replace(rest, past=past)


def _common(prompts: Sequence[Ids]) -> int:
    """How many tokens they all begin with, short of any one's last."""
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))
