"""How to ask a language model. Imports no torch."""

import math
import re
from dataclasses import dataclass

from unmix.core.errors import UnmixError
from unmix.core.options import Options, count, positive


@dataclass(frozen=True, kw_only=True)
class ChatOptions(Options):
    """How to ask a language model.

    Parameters
    ----------
    base_url
        The server, such as http://localhost:8000/v1. Default: OPENAI_BASE_URL or
        ANTHROPIC_BASE_URL, or else the maker's own.
    max_cost
        Most dollars that this command may spend.
    price
        Dollars for a million tokens in, and out. Needed unless unmix knows them.
    batch
        Use Anthropic's batch interface: half the price, and up to a day's wait.
    concurrency
        Most requests in flight.
    rpm
        Most requests a minute.
    reply_tokens
        Most tokens in a reply, thinking included. Default: 2,048, or 256 for hf.
    timeout
        Seconds to wait for a reply.
    """

    base_url: str | None = None
    max_cost: float = 5.0
    price: tuple[float, float] | None = None
    batch: bool = False
    concurrency: int = 8
    rpm: float | None = None
    reply_tokens: int | None = None
    timeout: float = 300.0

    def __post_init__(self) -> None:
        count(self.concurrency, "concurrency", 512)
        if self.reply_tokens is not None:
            count(self.reply_tokens, "reply-tokens", 2**16)
        positive(self.rpm, "rpm")
        positive(self.timeout, "timeout")
        if not all(0 <= dollars < math.inf for dollars in (self.max_cost, *(self.price or ()))):
            raise UnmixError("--max-cost and --price must be 0 or more.")
        if self.base_url is not None and not re.match(r"https?://[\w[]", self.base_url):
            raise UnmixError("--base-url must look like http://localhost:8000/v1.")
