"""A `transformers` model that can be read and edited at any site."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, overload
from unittest.mock import patch

import torch
from torch import Tensor

from unmix.core.dictionary import ModelId
from unmix.core.edits import Edit
from unmix.core.errors import UnmixError, first_line
from unmix.core.hardware import fast_dtype, pick_device
from unmix.core.site import Site
from unmix.inputs import pretrained
from unmix.inputs.hooks import Point, Sites, hooked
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
        self._edits: list[tuple[Site, set[bool]]] = []

    @classmethod
    def load(
        cls,
        name: str | Path,
        *,
        device: str | torch.device | None = None,
        dtype: torch.dtype = torch.float32,
        revision: str | None = None,
        bos: bool = True,
    ) -> "Model":
        """Load a hub name or a folder, on the accelerator if there is one."""
        name = _full_name(name)
        module, tokenizer, revision = pretrained.load(name, pick_device(device), dtype, revision)
        model = cls(module, tokenizer, bos=bos)
        model.name, model.revision = name, revision
        return model

    @classmethod
    def recorded(
        cls,
        was: ModelId,
        bos: bool,
        given: "str | Path | Model | None" = None,
        device: str | torch.device | None = None,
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
                )
            except UnmixError as error:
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
        return bool(self._edits)

    @property
    def id(self) -> ModelId:
        """The fingerprint hashes a sample of every weight, as it is now."""
        digest = hashlib.sha256()
        for weight in self.module.base_model.parameters():
            sample = weight.detach().flatten()[:: weight.numel() // 1024 + 1]
            digest.update(sample.float().cpu().numpy().tobytes())
        dtype = str(self.module.dtype).removeprefix("torch.")
        return ModelId(self.name, self.revision, dtype, digest.hexdigest()[:16])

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
        return Tokens(ids, mask, content, tokens.tree)

    def can_branch(self, length: int) -> bool:
        """Whether texts of this length give the same activations as a tree in one row."""
        config = self.module.config.get_text_config()
        return (
            bool(self.sites.family and self.sites.family.final_norm)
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
        tokens, found = self.tokenize(texts), dict[int, Tensor]()

        def keep(i: int, h: Tensor) -> Tensor:
            found[i] = _by_token(h, tokens.ids, sites[i]).where(tokens.mask[..., None], 0)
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
        self, texts: Inputs, *, grad: bool = False, resume: tuple[int, Tensor] | None = None
    ) -> Tensor:
        """Float32 next-token logits [text, position, vocabulary].

        `resume=(layer, h)` skips the blocks before `layer`; h is what `resid_pre.{layer}` held.
        """
        self._check_causal()
        with ExitStack() as stack:
            if resume:
                layer, h = resume
                self.site(Site("resid_pre", layer))
                if early := [s for s, _ in self._edits if s.layer is None or s.layer < layer]:
                    raise UnmixError(f"Resuming at block {layer} may skip the edit at {early[0]}.")
                h = h.to(self.module.dtype)
                for block in self.sites.blocks[:layer]:
                    stack.enter_context(patch.object(block, "forward", lambda *_, **__: h))
                stack.enter_context(
                    self.sites.blocks[layer].register_forward_pre_hook(
                        lambda _, args: (h, *args[1:]), prepend=True
                    )
                )
            return self._forward(self.tokenize(texts), grad).logits.float()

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
    ) -> list[list[int]]:
        """Each text's new tokens, up to the one that ends it. `done` may stop texts sooner."""
        self._check_causal()
        tokens = self.tokenize(texts, for_generation=True)
        self._check_length(tokens.ids.shape[1] + max_new_tokens)
        sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
        with self._running(grad=False), torch.random.fork_rng():
            torch.manual_seed(seed)
            out = self.module.generate(
                input_ids=tokens.ids,
                attention_mask=tokens.mask.long(),
                max_new_tokens=max_new_tokens,
                do_sample=bool(temperature),
                pad_token_id=self.tokenizer.marker,
                stopping_criteria=[lambda *_, **__: done()] if done else None,
                **sampling,
            )
        new, ends = out[:, tokens.ids.shape[1] :], self.module.generation_config.eos_token_id
        ended = torch.isin(new, new.new_tensor([] if ends is None else ends)).cumsum(1) > 0
        return [ids[~over].tolist() for ids, over in zip(new, ended, strict=True)]

    @contextmanager
    def edit(self, *edits: Edit) -> Iterator[None]:
        """Apply edits to every capture, score and generation inside the block.

        Edits at one site act in the order given.
        """
        ids = torch.empty(0)

        def see(current: Tensor) -> Tensor:  # during generation, only the newest tokens
            nonlocal ids
            ids = current
            return current

        sources: dict[int, Tensor] = {}

        def read(number: int, site: Site, h: Tensor) -> Tensor:
            sources[number] = _by_token(h, ids, site)
            return h

        def change(number: int, site: Site, fired: set[bool], h: Tensor) -> Tensor:
            fired.add(True)
            if (edit := edits[number]).reads:
                if number not in sources:
                    raise UnmixError(f"The edit at {site} needs {edit.reads}, which has not run.")
                edit = edit.given(sources.pop(number))
            before = _by_token(h, ids, site)
            with torch.autocast(h.device.type, enabled=False):
                after = edit(before, ids != self.tokenizer.marker)
            if not isinstance(after, Tensor) or after.shape != before.shape:
                raise UnmixError(f"An edit at {site} must return shape {list(before.shape)}.")
            return after.to(h.dtype)

        with ExitStack() as stack:
            stack.enter_context(hooked(Point(self.module.get_input_embeddings(), True), see))
            for number, edit in enumerate(edits):
                if edit.reads:
                    site, point = self.sites.find(edit.reads)
                    stack.enter_context(hooked(point, partial(read, number, site)))
                (site, point), fired = self.sites.find(edit.where), set[bool]()
                stack.enter_context(hooked(point, partial(change, number, site, fired)))
                self._edits.append((site, fired))
                stack.callback(self._edits.pop)
            yield

    @torch.no_grad()
    def unembedded(self, vectors: Tensor, site: Site) -> tuple[Tensor, Tensor] | None:
        """Two factors whose product, a @ b.T, is the direct effect of `vectors` on the logits.

        Later blocks are ignored, and so is the scale. None if the route is not known.
        """
        family = self.sites.family
        if not (family and family.final_norm and self.causal):
            return None
        if site.layer is None or site.name == "mlp_in":
            return None
        route = [self.module.base_model.get_submodule(family.final_norm)]
        if site.name in ("heads", "mlp_hidden"):
            outlet = Site("attn_out" if site.name == "heads" else "mlp_out", site.layer)
            projection, after = (self.sites.find(s)[1].module for s in (site, outlet))
            route = [projection, *([] if projection in after.modules() else [after]), *route]
        vectors = vectors.to(self.device, self.module.dtype)
        for step in route:
            vectors = step(vectors) - step(torch.zeros_like(vectors[:1]))  # leaves out the bias
        return vectors.float(), self.module.get_output_embeddings().weight.float()

    def _forward(self, tokens: Tokens, grad: bool) -> Any:
        options: dict[str, Any] = {"use_cache": False} if self.causal else {}
        mask = tokens.mask.long()
        if tokens.tree:
            options["position_ids"], visible = (part.to(self.device) for part in tokens.tree)
            mask = (~visible[:, None]).to(self.module.dtype) * torch.finfo(self.module.dtype).min
        elif not tokens.mask[:, 0].all():
            options["position_ids"] = (tokens.mask.cumsum(1) - 1).clamp(min=0)
        with self._running(grad):
            return self.module(input_ids=tokens.ids, attention_mask=mask, **options)

    @contextmanager
    def _running(self, grad: bool) -> Iterator[None]:
        """Turn dropout off for a while; after a whole pass, every edit must have acted."""
        training = [module for module in self.module.modules() if module.training]
        try:
            for module in training:
                module.training = False
            with torch.set_grad_enabled(grad):
                yield
        finally:
            for module in training:
                module.training = True
        if idle := [site for site, fired in self._edits if not fired]:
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


def _by_token(h: Tensor, ids: Tensor, site: str | Site) -> Tensor:
    if h.ndim != 3 or h.shape[:2] != ids.shape:
        raise UnmixError(
            f"{site} gives shape {list(h.shape)}, not one vector for each token. "
            "Choose another site."
        )
    return h.float()
