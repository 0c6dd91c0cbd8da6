"""A `transformers` model that can be read and edited at any site."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, overload

import torch
from torch import Tensor

from unmix.core.direction import ModelId
from unmix.core.edits import Edit, Together
from unmix.core.errors import UnmixError, first_line
from unmix.core.hardware import fast_dtype, pick_devices
from unmix.core.site import Site
from unmix.inputs import placement, pretrained
from unmix.inputs.editing import Editor, cache_in
from unmix.inputs.hooks import Hook, Sites, by_token, hooked
from unmix.inputs.kernels import fused_activations, replaced
from unmix.inputs.sampling import Sampler
from unmix.inputs.tokenizer import Inputs, Tokenizer, Tokens


class _Captured(Exception):
    """Ends a forward pass once the deepest site has been read."""


class Model:
    """Wraps a model and its tokenizer. Between calls, it leaves no trace on either.

    Every text starts with exactly one BOS (EOS, if the tokenizer has no BOS), unless `bos=False`.
    """

    def __init__(self, module: Any, tokenizer: Any, *, bos: bool = True) -> None:
        self.module = module
        vocabulary = module.get_input_embeddings().num_embeddings
        self.tokenizer = Tokenizer(tokenizer, vocabulary, bos=bos, closes=not self.causal)
        self.sites = Sites(module)
        self.name = _full_name(module.name_or_path or type(module).__name__)
        self.revision: str | None = None
        self._on_disk: dict[str, bytes] = {}
        self._fused = fused_activations(module)
        self._editor = Editor(module, self.sites, self.tokenizer.marker)

    @classmethod
    def load(
        cls,
        name: str | Path,
        *,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
        revision: str | None = None,
        bos: bool = True,
        until: placement.Until = (),
    ) -> "Model":
        """Load a hub name or a folder, on the accelerator if there is one.

        `device="cuda:0,cuda:1"` spreads the blocks. A model of over 3 billion parameters loads in
        bfloat16 by default. One that crowds its devices leaves on disk the blocks past all the
        sites in `until`.
        """
        name, devices = _full_name(name), pick_devices(device)
        module, tokenizer, revision = pretrained.load(name, devices, dtype, revision, until)
        model = cls(module, tokenizer, bos=bos)
        model.name, model.revision = name, revision
        return model

    @classmethod
    def of(
        cls, given: "str | Path | Model", device: str | torch.device | None, **options: Any
    ) -> "Model":
        """A model as it is, or loaded by its name."""
        return given if isinstance(given, Model) else cls.load(given, device=device, **options)

    @classmethod
    def recorded(
        cls,
        was: ModelId,
        bos: bool,
        given: "str | Path | Model | None" = None,
        device: str | torch.device | None = None,
        until: placement.Until = (),
    ) -> "Model":
        """The model that something was fitted on. `given` is that model, or where it is now."""
        if not isinstance(given, Model):
            try:
                given = cls.load(
                    given or was.name,
                    revision=None if given else was.revision,
                    dtype=getattr(torch, was.dtype),
                    device=device,
                    bos=bos,
                    until=until,
                )
            except pretrained.Unloadable as error:
                raise UnmixError(f"{first_line(error)}\nIf it has moved, pass --model.") from error
        if given.id.fingerprint != was.fingerprint or given.tokenizer.bos != bos:
            raise UnmixError(
                f"{given.name} does not have the weights, precision and BOS rule that this was "
                f"trained on. Point --model at the original {was.short}."
            )
        return given

    @property
    def device(self) -> torch.device:
        return self.module.device

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.module.parameters())

    @property
    def causal(self) -> bool:
        """Whether the model predicts next tokens."""
        return self.module.can_generate()

    @property
    def max_context(self) -> int:
        positions = getattr(self.module.config.get_text_config(), "max_position_embeddings", 2**20)
        # RoBERTa numbers its positions from just after the padding token's id.
        padding = getattr(getattr(self.module.base_model, "embeddings", None), "padding_idx", None)
        return positions if padding is None else positions - padding - 1

    @property
    def edited(self) -> bool:
        return bool(self._editor.active)

    @property
    def id(self) -> ModelId:
        dtype = str(self.module.dtype).removeprefix("torch.")
        fingerprint = placement.fingerprint(self.module.base_model, self._on_disk)
        return ModelId(self.name, self.revision, dtype, fingerprint)

    @property
    def identity(self) -> tuple[str, str, bool]:
        """What a study's result depends on."""
        return (own := self.id).fingerprint, own.dtype, self.tokenizer.bos

    def unedited(self) -> "Model":
        """For jobs that record the model, which says nothing of edits."""
        if self.edited:
            raise UnmixError("This records its model unedited. Leave the `model.edit` block first.")
        return self

    def site(self, site: str | Site) -> Site:
        """Check a site, and give it its usual name: "transformer.h.3" is "resid_post.3"."""
        return self.sites.find(site)[0]

    def width(self, site: str | Site) -> int:
        """The size n of one token's activation at a site."""
        return self.capture(torch.full((1, 2), self.tokenizer.marker), site).shape[-1]

    def feeds(self, site: Site, later: Site) -> bool:
        """Whether the forward pass reaches `site` before `later`."""
        reached: list[Tensor] = []

        def note(h: Tensor) -> Tensor:
            reached.append(h)
            return h

        with hooked(self.sites.find(site)[1], note):
            self.width(later)
        return bool(reached)

    def tokenize(self, texts: Inputs, *, for_generation: bool = False) -> Tokens:
        """Tokens padded on the right; for generation, on the left and with a chat's reply begun."""
        tokens = self.tokenizer.batch(texts, for_generation)
        self._check_length(tokens.ids.shape[1])
        ids, mask, content = (t.to(self.device) for t in (tokens.ids, tokens.mask, tokens.content))
        return replace(tokens, ids=ids, mask=mask, content=content)

    def can_branch(self, length: int) -> bool:
        """Whether texts of this length give the same activations as a tree in one row."""
        config, family = self.module.config.get_text_config(), self.sites.family
        return (
            bool(family and family.takes_any_mask)
            and not self.edited
            and not getattr(config, "use_bidirectional_attention", False)
            and getattr(config, "is_causal", True)
            and config._attn_implementation in ("sdpa", "eager")
            and length <= (getattr(config, "sliding_window", None) or length)
        )

    @overload
    def capture(
        self, texts: Inputs, sites: str | Site, *, grad: bool = ..., fast: bool = ...
    ) -> Tensor: ...

    @overload
    def capture(
        self, texts: Inputs, sites: list[Any], *, grad: bool = ..., fast: bool = ...
    ) -> list[Tensor]: ...

    def capture(
        self, texts: Inputs, sites: Any, *, grad: bool = False, fast: bool = False
    ) -> Tensor | list[Tensor]:
        """Float32 activations [text, position, n] at a site, or a list for a list of sites.

        The forward pass stops at the deepest site. Position 0 is BOS and padding is zero.
        `grad` keeps the graph; `fast` computes in bfloat16 where the hardware has it.
        """
        if isinstance(sites, str | Site):
            return self.capture(texts, [sites], grad=grad, fast=fast)[0]
        if not sites:
            return []
        tokens, found = self.tokenize(texts), dict[int, Tensor]()

        def keep(i: int, h: Tensor) -> Tensor:
            found[i] = by_token(h, tokens.ids, sites[i]).where(tokens.mask[..., None], 0)
            if len(found) == len(sites):
                raise _Captured
            return h

        half = fast and (self.module.dtype, fast_dtype(self.device)) == (
            torch.float32,
            torch.bfloat16,
        )
        with ExitStack() as stack, torch.autocast(self.device.type, torch.bfloat16, half):
            for i, site in enumerate(sites):
                stack.enter_context(hooked(self.sites.find(site)[1], partial(keep, i)))
            with suppress(_Captured):
                self._forward(tokens, grad)
        if missed := [str(site) for i, site in enumerate(sites) if i not in found]:
            raise UnmixError(f"The forward pass never reached {missed[0]}. Choose another site.")
        return [found[i] for i in range(len(sites))]

    def logits(
        self,
        texts: Inputs,
        *,
        grad: bool = False,
        resume: tuple[int, Tensor] | None = None,
        only: Tensor | None = None,
    ) -> Tensor:
        """Float32 next-token logits [text, position, vocabulary].

        `resume=(layer, h)` skips the blocks before `layer`; h is what `resid_pre.{layer}` held.
        With a mask `only` [text, position], just those are computed, as [token, vocabulary].
        """
        self._check_causal()
        with ExitStack() as stack:
            if resume:
                stack.enter_context(self._editor.resuming(*resume))
            if only is not None:
                head = Hook(self.module.get_output_embeddings(), True)
                stack.enter_context(hooked(head, lambda h: h[only][None]))
            logits = self._forward(self.tokenize(texts), grad).logits.float()
        return logits if only is None else logits[0]

    def remember(self, tokens: Tokens, rows: Sequence[int]) -> tuple[Any, Tokens]:
        """Read left-padded tokens once. Returns the `past` for texts that continue those `rows`."""
        tokens, index = self.tokenize(tokens), torch.tensor(rows, device=self.device)
        with hooked(Hook(self.module.get_output_embeddings(), True), lambda h: h[:, -1:]):
            cache = cache_in(self._forward(tokens, grad=False, remember=True))
        cache.reorder_cache(index)
        whole = tokens.whole()
        return cache, Tokens(whole.ids[index], whole.mask[index], whole.content[index])

    def generate(
        self, texts: Inputs, *, max_new_tokens: int = 32, temperature: float = 0.0, seed: int = 0
    ) -> str | list[str]:
        """The continuation of a string, or of each text in a list. Temperature 0 is greedy."""
        found = self.continue_ids(texts, max_new_tokens, temperature, seed)
        replies = [self.tokenizer.text(ids) for ids in found]
        return replies[0] if isinstance(texts, str) else replies

    def continue_ids(
        self,
        texts: Inputs,
        max_new_tokens: int,
        temperature: float = 0.0,
        seed: int = 0,
        done: Callable[[], Tensor] | None = None,
        streams: Sequence[int] | None = None,
    ) -> list[list[int]]:
        """Each text's new tokens, up to the one that ends it. `done` may stop texts sooner.

        Texts with the same number in `streams` draw with the same luck.
        """
        self._check_causal()
        given = self.tokenize(texts, for_generation=True)
        tokens = given.whole()
        self._check_length(tokens.ids.shape[1] + max_new_tokens)
        sampler = Sampler(temperature, seed, streams or range(len(tokens.ids)))
        with self._running(grad=False, prompt=tokens.mask.sum(1, keepdim=True)):
            out = self.module.generate(
                input_ids=tokens.ids,
                attention_mask=tokens.mask.long(),
                max_new_tokens=max_new_tokens,
                do_sample=False,
                num_beams=1,
                repetition_penalty=1.0,
                no_repeat_ngram_size=0,
                pad_token_id=self.tokenizer.marker,
                logits_processor=[sampler] if temperature else None,
                stopping_criteria=[lambda *_, **__: done()] if done else None,
                **self._cache(given),
            )
        new, ends = out[:, tokens.ids.shape[1] :], self.module.generation_config.eos_token_id
        ended = torch.isin(new, new.new_tensor([] if ends is None else ends)).cumsum(1) > 0
        return [ids[~over].tolist() for ids, over in zip(new, ended, strict=True)]

    def edit(self, *edits: Edit) -> AbstractContextManager[None]:
        """Apply edits to every capture, score and generation inside a `with` block.

        Edits at one site act in the order given. One that was made for another model is refused.
        """
        parts = Together(list(edits)).parts(self.sites.writers)
        for theirs in {part.model for part in parts}:
            if theirs and not theirs.like(self.id):
                raise UnmixError(
                    f"This edit was made for {theirs.short}, and {self.id.short} has other weights."
                    "\nTo move a direction on purpose, use Direction.along(direction.write, site)."
                )
        return self._editor.applying(parts)

    def _cache(self, tokens: Tokens) -> dict[str, Any]:
        """The arguments that continue from the tokens' past. A pass adds to its cache."""
        if not tokens.past:
            return {}
        renamed = "cache" in inspect.signature(self.module.forward).parameters
        name = "cache" if renamed else "past_key_values"
        return {"use_cache": True, name: copy.deepcopy(tokens.past[0])}

    def _forward(self, tokens: Tokens, grad: bool, remember: bool = False) -> Any:
        options: dict[str, Any] = ({"use_cache": remember} if self.causal else {}) | self._cache(
            tokens
        )
        mask = tokens.whole().mask.long()
        if tokens.tree:
            options["position_ids"], visible = (part.to(self.device) for part in tokens.tree)
            mask = (~visible[:, None]).to(self.module.dtype) * torch.finfo(self.module.dtype).min
        elif tokens.past or not mask[:, 0].all():
            options["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.ids.shape[1] :]
        with self._running(grad, tokens.prompt):
            return self.module(input_ids=tokens.ids, attention_mask=mask, **options)

    @contextmanager
    def _running(self, grad: bool, prompt: Tensor | None = None) -> Iterator[None]:
        """Turn dropout off for a while; after a whole pass, every edit must have acted."""
        training = [module for module in self.module.modules() if module.training]
        try:
            self._editor.prompt = None if prompt is None else prompt.to(self.device)
            for module in training:
                module.training = False
            with torch.set_grad_enabled(grad), replaced(self._fused):
                yield
        finally:
            self._editor.prompt = None
            for module in training:
                module.training = True
        if idle := [site for site, fired in self._editor.active if not fired]:
            raise UnmixError(f"The forward pass never reached the edit at {idle[0]}.")

    def _check_length(self, length: int) -> None:
        if length > self.max_context:
            raise UnmixError(
                f"That is {length:,} tokens, and {self.name} reads at most {self.max_context:,}."
            )

    def _check_causal(self) -> None:
        if not self.causal:
            raise UnmixError(f"{self.name} does not predict next tokens; use capture instead.")

    def __repr__(self) -> str:
        return f"Model({self.name}, on {self.device})"


def _full_name(name: str | Path) -> str:
    folder = Path(name).expanduser()
    return str(folder.resolve() if folder.is_dir() else name)
