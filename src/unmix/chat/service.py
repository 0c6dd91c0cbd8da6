"""What each kind of language model must provide."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar, Literal

from unmix.core.errors import UnmixError

Stop = Literal["done", "refused", "cut off", "error"]
Price = tuple[float, float]  # dollars for a million tokens in, and out

RETRIES = 5  # by the SDKs, which back off or follow the server's retry-after


@dataclass(frozen=True)
class Reply:
    """For an error, `text` is the cause. Token counts are None if the server gave none."""

    text: str
    stop: Stop
    tokens_in: int | None = None
    tokens_out: int | None = None


class Service:
    """`address` tells apart servers that use one model name. `price` is None if unknown."""

    address = ""
    price: Price | None = None
    most_tokens: ClassVar[int] = 2048  # in a reply, thinking included
    usual_tokens: ClassVar[int] = 200  # a guess, for estimates
    together: ClassVar[int] = 1  # prompts in one call of `reply`
    threads: ClassVar[bool] = True  # whether calls may overlap

    def reply(self, prompts: list[str], most_tokens: int) -> list[Reply]:
        raise NotImplementedError

    def check(self) -> None:
        """Raise now, at no cost, if no request could succeed."""


class Batches(Service):
    """A service that also answers in its own time, at half the price."""

    def submit(self, prompts: Mapping[str, str], most_tokens: int) -> str:
        """Returns the batch's id."""
        raise NotImplementedError

    def find(self, count: int, since: float) -> list[str]:
        """The batches of `count` requests that were made after a time."""
        raise NotImplementedError

    def collect(self, batch: str, pause: Callable[[int], None]) -> Iterator[tuple[str, Reply]]:
        """Each reply by its key. Until the batch ends, `pause` is given the number answered."""
        raise NotImplementedError


def sdk(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise UnmixError(f"{name}: models need their SDK: pip install '.[{name}]'.") from None


class Failed(UnmixError):
    """One request failed, and others may not."""


class NotFound(UnmixError):
    """The service knows no such model or batch."""


class Throttled(UnmixError):
    """Over a rate limit, even after retries."""


@contextmanager
def explained(name: str, library: Any, client: Any) -> Iterator[None]:
    """Turn an SDK's errors into ours. They are not chained, since a server may quote the key."""
    place = client.base_url.netloc.decode()
    try:
        yield
    except library.APITimeoutError:
        raise Failed(f"The server at {place} timed out.") from None
    except library.APIConnectionError:
        raise UnmixError(f"Cannot reach the server at {place}. Check it, or --base-url.") from None
    except library.APIStatusError as error:
        body = error.body.get("error", error.body) if isinstance(error.body, dict) else error.body
        said = str(body.get("message", body) if isinstance(body, dict) else body or "")
        raise refusal(
            name, error.status_code, f"{place} answered {error.status_code}", said
        ) from None
    except (library.APIError, ValueError, TypeError, AttributeError, LookupError):
        raise UnmixError(f"{place} does not answer as {name} does. Check --base-url.") from None


def refusal(name: str, status: int, what: str, said: str) -> UnmixError:
    for variable in (f"{name.upper()}_API_KEY", f"{name.upper()}_AUTH_TOKEN"):
        if key := os.environ.get(variable, "").strip():
            said = said.replace(key, "[key]")
    message = f"{what}: {' '.join(said.split())[:240]}"
    if status == 402 or re.search(
        r"credit|insufficient|current quota|usage limit", said, re.IGNORECASE
    ):
        return UnmixError(f"{message}\nThe account is out of credit or over its limit.")
    if status == 429:
        return Throttled(f"{message}\nPass a lower --rpm; the same command continues.")
    if status == 404:
        return NotFound(f"{message}\nCheck the model's name, and --base-url.")
    if fix := {
        401: f"The key was refused. Check {name.upper()}_API_KEY.",
        403: f"The key may not do this. Check {name.upper()}_API_KEY.",
    }.get(status):
        return UnmixError(f"{message}\n{fix}")
    return Failed(message)
