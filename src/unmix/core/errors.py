"""The one exception that unmix raises on purpose."""


class UnmixError(Exception):
    """A mistake in the input. The message names the cause and the fix, in one or two lines."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, short enough to quote in one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:240]
