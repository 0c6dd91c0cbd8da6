"""Anthropic's models, through the official SDK."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import takewhile
from typing import Any

from unmix.chat.service import RETRIES, Batches, Reply, Stop, explained, refusal, sdk
from unmix.core.errors import UnmixError

PRICES = {"claude-haiku-5-5": (0.10, 0.50), "claude-haiku-4-5": (1.0, 5.0)}  # in January 2027
STOPS: dict[str, Stop] = {"end_turn": "done", "stop_sequence": "done", "refusal": "refused"}


class Anthropic(Batches):
    usual_tokens = 400  # these models may think first

    def __init__(self, model: str, base_url: str | None, timeout: float) -> None:
        library = sdk("anthropic")
        self.client = library.Anthropic(base_url=base_url, timeout=timeout, max_retries=RETRIES)
        self.model, self.address = model, str(self.client.base_url)
        self.price = next((price for name, price in PRICES.items() if model.startswith(name)), None)
        self._explained = partial(explained, "anthropic", library, self.client)

    def check(self) -> None:
        self._require_key()
        with self._explained():
            self.client.models.retrieve(self.model)

    def reply(self, prompts: list[str], most_tokens: int) -> list[Reply]:
        self._require_key()
        with self._explained():
            create = self.client.messages.create
            return [_reply(create(**self._request(prompt, most_tokens))) for prompt in prompts]

    def submit(self, prompts: Mapping[str, str], most_tokens: int) -> str:
        self._require_key()
        requests = [
            {"custom_id": key, "params": self._request(prompt, most_tokens)}
            for key, prompt in prompts.items()
        ]
        with self._explained():  # a retry could be a second batch
            once = self.client.with_options(max_retries=0)
            return once.messages.batches.create(requests=requests).id

    def find(self, count: int, since: float) -> list[str]:
        self._require_key()
        with self._explained():
            newest_first = self.client.messages.batches.list()
            recent = takewhile(lambda batch: batch.created_at.timestamp() > since, newest_first)
            return [b.id for b in recent if sum(b.request_counts.to_dict().values()) == count]

    def collect(self, batch: str, pause: Callable[[int], None]) -> Iterator[tuple[str, Reply]]:
        self._require_key()
        batches = self.client.messages.batches
        with self._explained():
            while (found := batches.retrieve(batch)).processing_status != "ended":
                pause(found.request_counts.succeeded + found.request_counts.errored)
            for entry in [] if found.archived_at else batches.results(batch):
                yield entry.custom_id, _result(entry.result)

    def _request(self, prompt: str, most_tokens: int) -> dict[str, Any]:
        """The API has no sampling settings, so only the cache makes a reply repeatable."""
        messages = [{"role": "user", "content": prompt}]
        return {"model": self.model, "max_tokens": most_tokens, "messages": messages}

    def _require_key(self) -> None:
        if not (self.client.api_key or self.client.auth_token or self.client.credentials):
            raise UnmixError("There is no key for Anthropic. Set ANTHROPIC_API_KEY.")


def _reply(message: Any) -> Reply:
    text = "".join(block.text for block in message.content if block.type == "text")
    stop = STOPS.get(message.stop_reason, "cut off")
    return Reply(text, stop, message.usage.input_tokens, message.usage.output_tokens)


def _result(result: Any) -> Reply:
    if result.type == "succeeded":
        return _reply(result.message)
    said = result.error.error.message if result.type == "errored" else result.type
    return Reply(
        str(refusal("anthropic", 400, "A request in the batch failed", said)), "error", 0, 0
    )
