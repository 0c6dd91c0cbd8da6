"""The one exception that unmix raises on purpose, and safe wording for messages."""

import re


class UnmixError(Exception):
    """A mistake in the input. The message names the cause and the fix, in one or two lines."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, short enough to quote in one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:240]


def printable(text: str) -> str:
    """`text` with its control characters, newlines aside, spelled out."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
