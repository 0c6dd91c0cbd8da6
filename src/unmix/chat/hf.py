"""A Hugging Face chat model, in this process."""

from functools import cached_property
from pathlib import Path

import torch

from unmix.chat.service import Reply, Service
from unmix.core.errors import UnmixError
from unmix.inputs.model import Model


class HuggingFace(Service):
    price = (0.0, 0.0)
    most_tokens, usual_tokens = 256, 100
    together, threads = 8, False

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, device
        if (folder := Path(name).expanduser()).is_dir():  # its weights may change, and not its name
            self.address = self.model.id.fingerprint
            self.name = str(folder)

    @cached_property
    def model(self) -> Model:
        dtype = torch.float32 if self.device.type == "cpu" else torch.bfloat16
        model = Model.load(self.name, device=self.device, dtype=dtype)
        if not (model.causal and model.tokenizer.wrapped.chat_template):
            raise UnmixError(f"{self.name} has no chat template. Name an instruction-tuned model.")
        model.tokenizer.bos = model.tokenizer.chats_have_bos
        return model

    def check(self) -> None:
        assert self.model

    def reply(self, prompts: list[str], most_tokens: int) -> list[Reply]:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        tokens = self.model.tokenize(chats, for_generation=True)
        found = self.model.continue_ids(tokens, most_tokens)
        return [
            Reply(
                self.model.tokenizer.text(ids),
                "cut off" if len(ids) == most_tokens else "done",
                int(mask.sum()),
                len(ids),
            )
            for ids, mask in zip(found, tokens.mask, strict=True)
        ]
