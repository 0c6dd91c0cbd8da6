"""What requests will cost, and the cap on it."""

from collections.abc import Iterable
from dataclasses import dataclass

from unmix.chat.service import Price, Reply
from unmix.core.display import Result, Table
from unmix.core.errors import UnmixError

CHARACTERS = 3  # in a token, roughly: prompts are full of quotes and numbers
FRAMING = 64  # tokens that a service may add to a prompt


@dataclass(frozen=True, repr=False)
class Quote(Result):
    """Tokens and dollars are estimates, for the requests that have no stored reply yet."""

    judge: str
    questions: int
    requests: int
    tokens_in: int
    tokens_out: int
    dollars: float | None
    cap: float

    def tables(self) -> list[Table]:
        return [Table("Dry run: nothing was sent", [], [], [self.sentence()])]

    def sentence(self) -> str:
        if not self.requests:
            return f"{self.judge}: {self.questions:,} questions, and nothing to pay for."
        price = "price unknown" if self.dollars is None else f"${self.dollars:,.2f}"
        return (
            f"{self.judge}: {self.questions:,} questions, which need {self.requests:,} new "
            f"requests. About {self.tokens_in:,} tokens in and {self.tokens_out:,} out: {price}, "
            f"with a cap of ${self.cap:,.2f}."
        )


class Purse:
    """The most that a request could cost is set aside before it is sent, so the cap holds."""

    def __init__(self, price: Price | None, cap: float, most_tokens: int) -> None:
        self.price, self.cap, self.most_tokens = price, cap, most_tokens
        self.spent = self.reserved = 0.0

    def cost(self, tokens_in: int, tokens_out: int) -> float:
        price = self.price or (0, 0)
        return (tokens_in * price[0] + tokens_out * price[1]) / 1e6

    def worst(self, prompt: str) -> float:
        """No token is shorter than a byte."""
        return self.cost(len(prompt.encode()) + FRAMING, self.most_tokens)

    def approve(self, quote: Quote) -> None:
        if quote.dollars is None:
            raise UnmixError(
                f"The price of {quote.judge} is not known, so no cap could hold. Pass --price IN "
                "OUT, in dollars for a million tokens; --price 0 0 if it is free."
            )
        if self.spent + quote.dollars > self.cap:
            raise UnmixError(
                f"That would cost about ${self.spent + quote.dollars:,.2f}, and the cap is "
                f"${self.cap:,.2f}. Raise --max-cost, or ask about less."
            )

    def reserve(self, prompts: Iterable[str]) -> bool:
        amount = sum(map(self.worst, prompts))
        if fits := self.spent + self.reserved + amount <= self.cap or not amount:
            self.reserved += amount
        return fits

    def release(self, prompts: Iterable[str]) -> None:
        self.reserved -= sum(map(self.worst, prompts))

    def settle(self, prompt: str, reply: Reply) -> None:
        """Where the server does not say what it charged, as after a time-out, assume the worst."""
        self.release([prompt])
        if reply.tokens_in is None or reply.tokens_out is None:
            self.spent += self.worst(prompt)
        else:
            self.spent += self.cost(reply.tokens_in, reply.tokens_out)

    def empty(self) -> UnmixError:
        return UnmixError(
            f"Stopped at ${self.spent:,.2f}, since one more request could pass the cap of "
            f"${self.cap:,.2f}.\nThe replies are kept. The same command continues, under a new cap."
        )
