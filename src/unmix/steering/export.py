"""Edits for other programs: ablation in a model's own weights, and llama.cpp control vectors."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unmix.core import store
from unmix.core.direction import Direction
from unmix.core.edits import Ablate, Add, Edit
from unmix.core.errors import UnmixError
from unmix.core.hardware import require_memory
from unmix.core.site import Site
from unmix.inputs.hooks import Sites
from unmix.inputs.kernels import matrix
from unmix.inputs.model import Model


@torch.no_grad()
def ablated(model: Model, directions: list[Direction]) -> Any:
    """A copy of the model in which nothing writes along the directions (Arditi et al. 2024).

    Every matrix W that writes to the residual stream becomes W − u(uᵀW), and so do its biases and
    the embeddings.
    """
    family, kind = model.sites.family, model.module.config.model_type
    if not (family and family.final_norm and model.causal) or family.normalises_outputs:
        reason = (
            "a norm after each sublayer brings the direction back"
            if family
            else "unmix does not know its layout"
        )
        raise UnmixError(
            f"A weight edit would be wrong for {kind}: {reason}.\n"
            "Ablate with hooks instead: unmix.Ablate, or `unmix generate --ablate`."
        )
    for direction in directions:  # refuses another model's, site's or width's
        with model.edit(Ablate(direction, everywhere=True)):
            model.width("resid_post.0")
    size = model.nbytes
    require_memory(1.5 * size, model.device, "A copy of the model", "Export with --device cpu.")
    module = copy.deepcopy(model.module)
    vectors = torch.cat([direction.write for direction in directions]).float().to(model.device)
    inverse = torch.linalg.pinv(vectors)

    def project(rows: Tensor | None) -> None:
        if rows is not None:
            rows.copy_(rows.float() - rows.float() @ inverse @ vectors)

    head = module.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.clone())  # if it is the embedding, it must not change
    module.config.tie_word_embeddings = False
    for table in module.base_model.modules():
        if isinstance(table, nn.Embedding):
            project(table.weight)
    sites = Sites(module)
    for layer in range(len(sites.blocks)):
        for name in ("heads", "mlp_hidden"):
            writer: Any = sites.find(Site(name, layer))[1].module
            project(matrix(writer).T)
            project(writer.bias)
    return module


def control_vectors(model: Model, edits: list[Edit]) -> dict[int, Tensor]:
    """What the edits add to the output of each block, as llama.cpp numbers them: from 0."""
    found: dict[int, Tensor] = {}
    for edit in edits:
        site = model.site(edit.where)
        one = isinstance(edit, Add) and torch.as_tensor(edit.strength).numel() == 1
        if not (isinstance(edit, Add) and one and site.in_stream) or site.name == "attn_out":
            raise UnmixError(
                "A control vector adds one fixed vector to a block's output, and "
                f"{type(edit).__name__} at {site} does something else."
            )
        assert site.layer is not None
        if (block := site.layer - (site.name == "resid_pre")) < 1:
            raise UnmixError(f"llama.cpp adds nothing before the output of block 1, as at {site}.")
        with model.edit(edit):  # refuses another model's, or width's
            model.width(site)
        found[block] = found.get(block, 0) + float(edit.strength) * edit.direction.write.cpu().sum(
            0
        )
    return found


def write_gguf(model: Model, vectors: dict[int, Tensor], path: Path) -> None:
    try:
        import gguf
    except ImportError:
        raise UnmixError("Control vectors need the extra: pip install '.[gguf]'.") from None
    with store.atomic(path) as scratch:
        writer = gguf.GGUFWriter(scratch, "controlvector")
        writer.add_string("controlvector.model_hint", model.module.config.model_type)
        writer.add_int32("controlvector.layer_count", len(vectors))
        for block, vector in sorted(vectors.items()):
            writer.add_tensor(f"direction.{block}", vector.detach().float().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
