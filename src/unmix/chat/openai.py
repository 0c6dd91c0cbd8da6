"""OpenAI's models, or any server with its chat interface: vLLM, llama.cpp, Ollama."""

import os
from contextlib import suppress
from functools import partial

from unmix.chat.service import RETRIES, Failed, Reply, Service, Stop, explained, sdk
from unmix.core.errors import UnmixError

LOOPBACK = ("localhost", "127.0.0.1", "::1")
STOPS: dict[str, Stop] = {"length": "cut off", "content_filter": "refused"}


class OpenAI(Service):
    def __init__(self, model: str, base_url: str | None, timeout: float) -> None:
        self.library, self.key = sdk("openai"), os.environ.get("OPENAI_API_KEY")
        self.client = self.library.OpenAI(
            api_key=self.key or "none", base_url=base_url, timeout=timeout, max_retries=RETRIES
        )
        self.model, self.address = model, str(self.client.base_url)
        host = self.client.base_url.host
        self.price = (0.0, 0.0) if host in LOOPBACK else None
        self.official = host.endswith((".openai.com", ".openai.azure.com"))
        self._explained = partial(explained, "openai", self.library, self.client)

    def check(self) -> None:
        """Not every server lists its models, nor may every key."""
        self._require_key()
        unlisted = self.library.NotFoundError, self.library.PermissionDeniedError
        with suppress(Failed), self._explained(), suppress(*unlisted):
            self.client.with_options(max_retries=1).models.list()

    def reply(self, prompts: list[str], most_tokens: int) -> list[Reply]:
        self._require_key()
        with self._explained():
            return [self._reply(prompt, most_tokens) for prompt in prompts]

    def _reply(self, prompt: str, most_tokens: int) -> Reply:
        # OpenAI's reasoning models refuse the older settings, and some servers know only those.
        older = {"max_tokens": most_tokens, "temperature": 0}
        found = self.client.chat.completions.create(
            model=self.model,
            messages=[{"role": "user", "content": prompt}],
            **{"max_completion_tokens": most_tokens} if self.official else older,
        )
        if not found.choices or found.choices[0].finish_reason in ("abort", "error"):
            raise Failed("The server broke off its reply.")
        message, usage = found.choices[0].message, found.usage
        stop = "refused" if message.refusal else STOPS.get(found.choices[0].finish_reason, "done")
        tokens = (usage.prompt_tokens, usage.completion_tokens) if usage else ()
        return Reply(message.content or message.refusal or "", stop, *tokens)

    def _require_key(self) -> None:
        if self.official and not self.key:
            raise UnmixError("Set OPENAI_API_KEY, or name your own server with --base-url.")
