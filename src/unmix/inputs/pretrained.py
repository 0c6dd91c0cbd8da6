"""Loading a `transformers` model by name, with no remote code and no arbitrary pickle.

Importing `transformers` takes seconds, so here and elsewhere that waits until a model is needed.
"""

import copy
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from unmix.core import store
from unmix.core.display import note
from unmix.core.errors import UnmixError, first_line
from unmix.core.hardware import require_memory
from unmix.inputs import placement


class Unloadable(UnmixError):
    pass


def load(
    name: str,
    devices: Sequence[torch.device],
    dtype: torch.dtype | None,
    revision: str | None = None,
    until: placement.Until = (),
    classifier: bool = False,
) -> tuple[Any, Any, str | None]:
    """The model, its tokenizer, and the hub commit they came from (None for a folder)."""
    import transformers
    from transformers.models.auto import modeling_auto as kinds

    with _loading(name):
        options: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
        config = transformers.AutoConfig.from_pretrained(name, **options)
        if config.is_encoder_decoder and not classifier:
            raise UnmixError(f"{name} is an encoder-decoder. Use a decoder or an encoder model.")
        causal = config.model_type in kinds.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        causal &= config.model_type not in kinds.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModel
        auto = transformers.AutoModelForSequenceClassification if classifier else auto
        with torch.device("meta"):
            skeleton = auto.from_config(copy.deepcopy(config), trust_remote_code=False)
        if dtype is None and skeleton.num_parameters() > placement.LARGE:
            note(f"{name} is large, so it loads in bfloat16.")
            dtype = torch.bfloat16
        dtype = dtype or torch.float32
        places = placement.device_map(skeleton, dtype, devices, until)
        for device in devices:
            parts = [part for part, place in places.items() if place == str(device)]
            weights = {
                w
                for p in (parts if places else [""])
                for w in skeleton.get_submodule(p).parameters()
            }
            size = sum(weight.numel() for weight in weights) * dtype.itemsize
            require_memory(size, device, name, "Name more devices: --device cuda:0,cuda:1.")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UnmixError(f"{name} has no tokenizer. Save it there with save_pretrained.")
        if places:  # the folder is only for weights that cannot be read from their own files
            scratch = tempfile.TemporaryDirectory()
            options |= {"device_map": places, "offload_folder": scratch.name}
        module, loaded = auto.from_pretrained(
            name, dtype=dtype, output_loading_info=True, **options
        )
        if places:
            weakref.finalize(module, scratch.cleanup)
        # An encoder's pooler is often left out of its checkpoint, and no site depends on it.
        if missing := sorted(k for k in loaded["missing_keys"] if classifier or "pooler" not in k):
            raise UnmixError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}.")
        if not Path(name).is_dir():
            config_file = transformers.utils.cached_file(name, "config.json", revision=revision)
            revision = Path(config_file).parent.name
    return module if places else module.to(devices[0]), tokenizer, revision


def untrained(module: Any, seed: int) -> Any:
    """A model of the same architecture with fresh random weights."""
    with _quiet(), torch.random.fork_rng():
        torch.manual_seed(~seed)
        return type(module)(copy.deepcopy(module.config))


def save(module: Any, tokenizer: Any, folder: Path) -> None:
    with store.atomic_folder(folder) as scratch, _quiet():
        module.save_pretrained(scratch)
        tokenizer.save_pretrained(scratch)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        with _quiet():
            yield
    except (OSError, ValueError, SafetensorError) as error:
        raise Unloadable(
            f"Cannot load the model '{name}': {first_line(error)}\n"
            "Give a Hugging Face name, such as distilbert/distilgpt2, or a model's folder."
        ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Keep `transformers` quiet unless it is slow."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"delay": 2}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
