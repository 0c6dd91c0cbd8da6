"""Many prompts in, their replies out, with nothing paid for twice."""

import hashlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import cached_property
from pathlib import Path

import torch

from unmix.chat.anthropic import Anthropic
from unmix.chat.hf import HuggingFace
from unmix.chat.log import Log
from unmix.chat.openai import OpenAI
from unmix.chat.options import ChatOptions
from unmix.chat.service import Batches, Failed, NotFound, Reply, Service, Throttled
from unmix.chat.spending import CHARACTERS, Purse, Quote
from unmix.core import store
from unmix.core.display import note, progress
from unmix.core.errors import UnmixError

SERVICES: dict[str, Callable[[str, ChatOptions, torch.device], Service]] = {
    "anthropic": lambda model, options, _: Anthropic(model, options.base_url, options.timeout),
    "openai": lambda model, options, _: OpenAI(model, options.base_url, options.timeout),
    "hf": lambda model, _, device: HuggingFace(model, device),
}
ERROR_SHARE, ERRORS_IN_A_ROW = 0.01, 5  # more than either stops the run
BATCH_REQUESTS = 10_000  # a batch holds at most 256 MB
POLL_SECONDS = 30
CLOCK_SKEW = 600  # seconds, between here and the service

_LOST = Reply("The service gave no reply to a request.", "error")


class Chat:
    """A language model named as SERVICE:MODEL. Its replies are kept in a file in `folder`."""

    def __init__(self, name: str, options: ChatOptions, folder: Path, device: torch.device) -> None:
        kind, _, model = name.partition(":")
        if kind not in SERVICES or not model:
            forms = ", ".join(f"{kind}:MODEL" for kind in SERVICES)
            raise UnmixError(f"This needs a language model, and '{name}' is none. Use {forms}.")
        self.service = service = SERVICES[kind](model, options, device)
        if options.batch and not isinstance(service, Batches):
            raise UnmixError("--batch applies only to anthropic: models.")
        # Reports get shared, so a model's folder goes by its last name only.
        self.name = f"hf:{Path(model).name}" if kind == "hf" and service.address else name
        self.options, self.most_tokens = options, options.reply_tokens or service.most_tokens
        self.identity = store.file_name(self.name, service.address)
        self._path = folder / f"{self.identity}.jsonl"
        price, share = options.price or service.price, 0.5 if options.batch else 1
        price = price and (share * price[0], share * price[1])
        self.purse = Purse(price, options.max_cost, self.most_tokens)
        self._errors: dict[str, Reply] = {}  # not asked again until the next command

    @cached_property
    def log(self) -> Log:
        return Log(self._path)

    def check(self) -> None:
        """Raise before other costly work, if asking could not succeed."""
        self.purse.approve(self.quote([]))
        self.service.check()

    def quote(self, prompts: Iterable[str]) -> Quote:
        return self._survey(prompts)[0]

    def approve(self, quote: Quote) -> None:
        """Say what it will cost, and raise if that is too much."""
        if quote.requests:
            note(quote.sentence())
            self.purse.approve(quote)

    def stored(self, prompt: str) -> Reply | None:
        return self._known(_key(prompt))

    def ask(self, prompts: Sequence[str]) -> list[Reply]:
        self.fetch(prompts)
        return [self.stored(prompt) or _LOST for prompt in prompts]

    def fetch(self, prompts: Iterable[str]) -> None:
        """Say what the missing replies will cost, and get them."""
        quote, missing = self._survey(prompts)
        if not missing:
            return
        self.approve(quote)
        self._allowed, self._in_a_row = len(self._errors) + ERROR_SHARE * quote.questions, 0
        for submitted in list(self.log.batches):
            self._collect(submitted)
        left = deque(item for item in missing.items() if not self._known(item[0]))
        (self._in_batches if self.options.batch else self._at_once)(left)
        if self.purse.spent:
            note(f"Spent ${self.purse.spent:,.2f}.")
        counts = ((self._known(key), prompt) for key, prompt in missing.items())
        if cut := sum(1 for r, p in counts if r and 0 < (r.tokens_in or 0) < len(p) / 8):
            note(
                f"The server read far fewer tokens than were sent, in {cut:,} requests. If it "
                "cuts long prompts short, as Ollama does, raise its context and delete "
                f"{self._path}."
            )

    def _known(self, key: str) -> Reply | None:
        return self.log.reply(key, self.most_tokens) or self._errors.get(key)

    def _survey(self, prompts: Iterable[str]) -> tuple[Quote, dict[str, str]]:
        missing, questions = {}, 0
        for prompt in prompts:
            questions += 1
            if not self._known(key := _key(prompt)):
                missing[key] = prompt
        owed = {key for b in self.log.batches.values() if "id" in b for key in b["keys"]}
        new = [prompt for key, prompt in missing.items() if key not in owed]
        usual = min(self.service.usual_tokens, self.most_tokens)
        tokens = sum(map(len, new)) // CHARACTERS, usual * len(new)
        dollars = self.purse.cost(*tokens) if self.purse.price else None
        return Quote(self.name, questions, len(new), *tokens, dollars, self.purse.cap), missing

    def _at_once(self, left: deque[tuple[str, str]]) -> None:
        """A rate limit halves the concurrency. On a failure or Ctrl-C, the requests in flight
        still finish and are kept."""
        service, gap, due = self.service, 60 / (self.options.rpm or float("inf")), 0.0
        width = self.options.concurrency if service.threads else 1
        flying: dict[Future[list[Reply]], tuple[dict[str, str], int]] = {}
        with progress("Asking", len(left)) as advance, ThreadPoolExecutor(width) as pool:
            while left or flying:
                while left and len(flying) < width:
                    group = dict(left[i] for i in range(min(service.together, len(left))))
                    if not self.purse.reserve(group.values()):
                        break
                    for _ in group:
                        left.popleft()
                    time.sleep(max(0, due - time.monotonic()))
                    due = time.monotonic() + gap
                    flying[pool.submit(self._send, group)] = group, width
                if not flying:
                    raise self.purse.empty()
                for done in wait(flying, return_when=FIRST_COMPLETED).done:
                    group, allowed = flying.pop(done)
                    if isinstance(done.exception(), Throttled) and allowed > 1:
                        self.purse.release(group.values())
                        left.extendleft(group.items())
                        width = min(width, allowed // 2)
                        continue
                    for item, reply in zip(group.items(), done.result(), strict=True):
                        self._settle(*item, reply)
                    advance(len(group))

    def _send(self, group: dict[str, str]) -> list[Reply]:
        try:
            replies = self.service.reply(list(group.values()), self.most_tokens)
        except Failed as error:
            return [Reply(str(error), "error")] * len(group)
        for key, reply in zip(group, replies, strict=True):
            self.log.add(key=key, reply=vars(reply), most_tokens=self.most_tokens)
        return replies

    def _settle(self, key: str, prompt: str, reply: Reply) -> None:
        """A few requests may fail for reasons of their own. Many point to a common cause."""
        self.purse.settle(prompt, reply)
        self._in_a_row = self._in_a_row + 1 if reply.stop == "error" else 0
        if reply.stop == "error":
            self._errors[key] = reply
            if len(self._errors) > self._allowed or self._in_a_row > ERRORS_IN_A_ROW:
                raise UnmixError(
                    f"{reply.text}\nReplies so far are kept; the same command continues."
                )

    def _in_batches(self, left: deque[tuple[str, str]]) -> None:
        """Submit all that the cap allows, wait for it, and go on."""
        assert isinstance(self.service, Batches)
        while left:
            wave: dict[float, dict[str, str]] = {}
            while left and self.purse.reserve([left[0][1]]):
                batch = dict([left.popleft()])
                while left and len(batch) < BATCH_REQUESTS and self.purse.reserve([left[0][1]]):
                    batch.update([left.popleft()])
                # Noted first, so that a batch whose id never arrives can be looked for.
                wave[now := time.time()] = batch
                self.log.add(submitted=now, keys=list(batch), most_tokens=self.most_tokens)
                self.log.add(submitted=now, id=self.service.submit(batch, self.most_tokens))
            if not wave:
                raise self.purse.empty()
            if left:
                dearest = sum(self.purse.worst(prompt) for _, prompt in left)
                note(
                    f"{len(left):,} requests wait for a later batch, since long replies could "
                    f"pass the cap. A --max-cost of {math.ceil(self.purse.cap + dearest)} would "
                    "send all at once."
                )
            for submitted, batch in wave.items():
                replies = self._collect(submitted)
                for key, prompt in batch.items():
                    self._settle(key, prompt, replies.get(key, _LOST))

    def _collect(self, submitted: float) -> dict[str, Reply]:
        assert isinstance(self.service, Batches)
        batch, replies, answered = self.log.batches[submitted], dict[str, Reply](), 0
        keys = set(batch["keys"])

        def pause(count: int) -> None:
            nonlocal answered
            advance(count - answered)
            answered = count
            time.sleep(min(POLL_SECONDS, 0.1 + (time.time() - submitted) / 10))

        ids = (
            [batch["id"]] if "id" in batch else self.service.find(len(keys), submitted - CLOCK_SKEW)
        )
        for one in ids:
            note(f"Waiting for {one}, at most a day. If you stop, the same command collects it.")
            try:
                with progress("Waiting", len(keys)) as advance:
                    replies |= {k: r for k, r in self.service.collect(one, pause) if k in keys}
            except NotFound:
                raise UnmixError(
                    f"The service does not know the batch {one}. Use the key that submitted it.\n"
                    f"To give it up and pay again, delete the line that names it in {self._path}."
                ) from None
        for key, reply in replies.items():
            if reply.stop != "error":
                self.log.add(key=key, reply=vars(reply), most_tokens=batch["most_tokens"])
        self.log.add(submitted=submitted, collected=True)
        return replies


def _key(prompt: str) -> str:
    return hashlib.sha256(prompt.encode()).hexdigest()
