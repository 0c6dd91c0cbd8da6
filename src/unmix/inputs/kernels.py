"""Quicker kernels for the same layers. The results differ by rounding alone."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from unmix.core.hardware import onednn_linear, prefers_onednn

Forwards = Mapping[nn.Module, Callable[..., Any]]


@contextmanager
def replaced(forwards: Forwards) -> Iterator[None]:
    """Each module computes with its function, until the block ends."""
    before = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, own in before.items():
            vars(module).pop("forward", None)
            if own:
                vars(module)["forward"] = own


def fused_activations(model: nn.Module) -> Forwards:
    """GPT-2 spells its GELU out, in eight passes over the activations."""
    return dict.fromkeys(_plain(model, "NewGELUActivation"), partial(F.gelu, approximate="tanh"))


def quick_products(model: nn.Module) -> Forwards:
    """For long passes that need no gradients. GPT-2's matrices are then held twice."""
    return {
        layer: partial(onednn_linear, weight=matrix(layer).contiguous(), bias=layer.bias)
        for layer in _plain(model, "Linear", "Conv1D")
        if prefers_onednn(layer.weight)
    }


def matrix(layer: Any) -> Tensor:
    """A linear layer's weights as [out, in], which GPT-2's Conv1D holds the other way round."""
    return layer.weight.T if type(layer).__name__ == "Conv1D" else layer.weight


def _plain(model: nn.Module, *kinds: str) -> list[Any]:
    """Leaves out the modules that someone has wrapped, as offloading does."""
    found = (module for module in model.modules() if type(module).__name__ in kinds)
    own = (m for m in found if type(m).__module__.startswith(("torch.nn.modules", "transformers.")))
    return [module for module in own if "forward" not in vars(module)]
