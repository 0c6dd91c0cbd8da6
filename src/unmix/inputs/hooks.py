"""Finding a site among a model's modules, and reading or changing what passes through it."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unmix.core.errors import UnmixError
from unmix.core.site import KINDS, Site
from unmix.inputs.families import FAMILIES


class Hook(NamedTuple):
    module: nn.Module
    is_input: bool


class Sites:
    """The sites of one `transformers` model."""

    def __init__(self, module: Any) -> None:
        self.family = FAMILIES.get(module.config.model_type)
        self.blocks: list[nn.Module] = []
        self._named: dict[Site, Hook] = {}
        if self.family:
            self.blocks = list(module.base_model.get_submodule(self.family.blocks))
            for layer, block in enumerate(self.blocks):
                for kind in KINDS:
                    path, is_input = self.family.locate(kind)
                    self._named[Site(kind, layer)] = Hook(block.get_submodule(path), is_input)
        self._paths = dict(module.named_modules())
        self._base_paths = dict(module.base_model.named_modules())
        self._depth = getattr(module.config.get_text_config(), "num_hidden_layers", None)
        self.embeddings = Site(self._path(module.get_input_embeddings()))
        self._head = module.get_output_embeddings()

    def _path(self, module: nn.Module) -> str:
        return next(path for path, other in self._paths.items() if other is module)

    def middle(self) -> Site:
        """Where dictionaries are trained by default."""
        if not self.family:
            raise UnmixError(f"This model needs --site.\n{self.choices()}")
        return Site("resid_pre", len(self.blocks) // 2)

    def unembedding(self) -> Site:
        """What the logits are computed from."""
        return Site(f"{self._path(self._head)}:input")

    def layers(self) -> list[Site]:
        """The stream as it enters the first block, and as it leaves each."""
        if self.family:
            return [Site("resid_pre", 0), *(Site("resid_post", i) for i in range(len(self.blocks)))]
        for path, module in self._paths.items():
            if isinstance(module, nn.ModuleList) and len(module) == self._depth:
                return [Site(f"{path}.0:input"), *(Site(f"{path}.{i}") for i in range(len(module)))]
        raise UnmixError(f"Cannot find this model's blocks, so pass --site.\n{self.choices()}")

    def writers(self) -> list[Site]:
        """Where everything in the residual stream comes from: the embeddings, and each sublayer."""
        if not (self.family and self.family.final_norm):
            raise UnmixError("unmix does not know what writes to this model's residual stream.")
        kinds, layers = ("attn_out", "mlp_out"), range(len(self.blocks))
        return [Site("resid_pre", 0), *(Site(kind, layer) for layer in layers for kind in kinds)]

    def find(self, site: str | Site) -> tuple[Site, Hook]:
        """The site under its usual name, and its place."""
        site = Site.parse(site)
        if site in self._named:
            return site, self._named[site]
        path = site.name.removesuffix(":input")
        module = self._paths.get(path, self._base_paths.get(path))
        if site.layer is not None or not path or module is None:
            raise UnmixError(f"This model has no site '{site}'.\n{self.choices()}")
        point = Hook(module, path != site.name)
        return next((name for name, p in self._named.items() if p == point), site), point

    def choices(self) -> str:
        paths = dict.fromkeys(re.sub(r"\b\d+\b", "N", path) for path in self._paths if path)
        if self.family:
            return (
                f"Sites are {', '.join(f'{kind}.N' for kind in KINDS)}, with N from 0 to "
                f"{len(self.blocks) - 1}; or a module path, such as "
                f"{next(p for p in paths if p.endswith(f'N.{self.family.mlp}'))}."
            )
        return f"Name one of its modules: {', '.join(sorted(paths, key=len)[:30])}."


def by_token(h: Tensor, tokens: Tensor, site: str | Site) -> Tensor:
    if h.ndim != 3 or h.shape[:2] != tokens.shape:
        raise UnmixError(
            f"{site} gives shape {list(h.shape)}, not one vector for each token. "
            "Choose another site."
        )
    return h.to(tokens.device, torch.float32)


@contextmanager
def hooked(point: Hook, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Pass the tensor at `point` through `change`, until the block ends."""

    def first(value: Any) -> Any:
        if isinstance(value, tuple) and value:
            return (first(value[0]), *value[1:])
        if not isinstance(value, Tensor):
            raise UnmixError(
                f"{type(point.module).__name__} does not pass a tensor there. "
                "Name one of the modules inside it, or the output of the one before."
            )
        return change(value)

    if point.is_input:
        handle = point.module.register_forward_pre_hook(lambda _, args: first(args))
    else:
        handle = point.module.register_forward_hook(lambda _, args, output: first(output))
    with handle:
        yield
