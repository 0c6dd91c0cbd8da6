"""Quicker kernels for the same layers, for long passes that need no gradients."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch.nn.functional as F
from torch import nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from unmix.core.hardware import onednn_linear, prefers_onednn


@contextmanager
def quick_kernels(model: nn.Module) -> Iterator[None]:
    """The results differ by rounding alone. With oneDNN, GPT-2's matrices are held twice."""
    with ExitStack() as stack:
        for module in model.modules():
            if "forward" in vars(module):  # someone else's wrapper, such as one that offloads
                continue
            if type(module) is NewGELUActivation:
                forward = partial(F.gelu, approximate="tanh")
            elif type(module) in (nn.Linear, Conv1D) and prefers_onednn(module.weight):  # type: ignore[arg-type]
                weight = module.weight.T if type(module) is Conv1D else module.weight
                forward = partial(onednn_linear, weight=weight.contiguous(), bias=module.bias)  # type: ignore[arg-type, operator]
            else:
                continue
            stack.enter_context(patch.object(module, "forward", forward))
        yield
