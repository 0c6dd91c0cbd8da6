"""Hooking edits into a model, and telling each which tokens it is looking at."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unmix.core.edits import Edit, Places
from unmix.core.errors import UnmixError
from unmix.core.site import Site
from unmix.inputs.hooks import Hook, Sites, by_token, hooked
from unmix.inputs.kernels import replaced


def cache_in(values: Mapping[str, Any]) -> Any:
    """The cache among a model's arguments or outputs. Its name differs between releases."""
    from transformers import Cache

    return next((value for value in values.values() if isinstance(value, Cache)), None)


class Editor:
    """The edits now on one model. `prompt` is set by whoever knows where the prompts end."""

    def __init__(self, module: Any, sites: Sites, marker: int) -> None:
        self.module, self.sites, self.marker = module, sites, marker
        self.active: list[tuple[Site, set[bool]]] = []  # each edit's site, and whether it has acted
        self.prompt: Tensor | None = None

    @contextmanager
    def applying(self, edits: Sequence[Edit]) -> Iterator[None]:
        """Each of the edits is at one site."""
        sources, call = dict[int, Tensor](), dict[str, Any]()
        at = Places(*[torch.empty(0)] * 3)

        def see(ids: Tensor) -> Tensor:
            nonlocal at
            at = self._places(ids, call, at.prompt)
            call.clear()
            return ids

        def read(number: int, site: Site, h: Tensor) -> Tensor:
            sources[number] = by_token(h, at.content, site)
            return h

        def change(number: int, site: Site, fired: set[bool], h: Tensor) -> Tensor:
            fired.add(True)
            if (edit := edits[number]).reads:
                if number not in sources:
                    raise UnmixError(f"The edit at {site} needs {edit.reads}, which has not run.")
                edit = edit.given(sources.pop(number))
            before = by_token(h, at.content, site)
            with torch.autocast(h.device.type, enabled=False):
                after = edit(before, at)
            if not isinstance(after, Tensor) or after.shape != before.shape:
                raise UnmixError(f"An edit at {site} must return shape {list(before.shape)}.")
            return after.to(h)

        with ExitStack() as stack:
            stack.enter_context(
                self.module.register_forward_pre_hook(
                    lambda _, args, keywords: call.update(keywords), with_kwargs=True
                )
            )
            stack.enter_context(hooked(Hook(self.module.get_input_embeddings(), True), see))
            for number, edit in enumerate(edits):
                if edit.reads:
                    site, point = self.sites.find(edit.reads)
                    stack.enter_context(hooked(point, partial(read, number, site)))
                (site, point), fired = self.sites.find(edit.where), set[bool]()
                stack.enter_context(hooked(point, partial(change, number, site, fired)))
                self.active.append((site, fired))
                stack.callback(self.active.pop)
            yield

    @contextmanager
    def resuming(self, layer: int, h: Tensor) -> Iterator[None]:
        """Passes skip the blocks before `layer`, which then gets h."""
        self.sites.find(Site("resid_pre", layer))
        if early := [site for site, _ in self.active if site.needs_block < layer]:
            raise UnmixError(f"Resuming at block {layer} may skip the edit at {early[0]}.")
        blocks, passed = self.sites.blocks, [h.to(self.module.dtype)]
        with ExitStack() as stack:
            stack.enter_context(replaced(dict.fromkeys(blocks[:layer], lambda *_, **__: passed[0])))
            if layer:  # the output of the block before may be edited
                keep = blocks[layer - 1].register_forward_hook(lambda *call: passed.append(call[2]))
                stack.enter_context(keep)
            stack.enter_context(
                blocks[layer].register_forward_pre_hook(
                    lambda _, args: (passed[-1], *args[1:]), prepend=True
                )
            )
            yield

    def _places(self, ids: Tensor, call: dict[str, Any], last_prompt: Tensor) -> Places:
        """From the model's own arguments, so that it holds for plain `transformers` calls too."""
        mask, cache = call.get("attention_mask"), cache_in(call)
        past, (rows, length) = 0 if cache is None else int(cache.get_seq_length()), ids.shape
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            mask = ids.new_ones(rows, past + length)
        counts = mask.long().cumsum(1)[:, -length:]
        prompt = self.prompt
        if prompt is None:
            prompt = last_prompt if past and len(last_prompt) == rows else counts[:, -1:]
        return Places(ids != self.marker, (counts - 1).where(mask[:, -length:].bool(), -1), prompt)
