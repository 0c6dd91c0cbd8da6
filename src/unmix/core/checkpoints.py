"""When a long job saves: now and then, and once more if it is told to stop."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from unmix.core import ranks
from unmix.core.errors import UnmixError

SECONDS = 30.0
SHARE = 1 / 30  # of the time, at most, goes to saving


@contextmanager
def checkpointed(save: Callable[[], None]) -> Iterator[Callable[[], None]]:
    """Yields a function to call, on every rank alike, wherever the job's state is whole.

    SIGTERM and Ctrl-C wait for its next call, and take effect after a last save. A second Ctrl-C
    does not wait.
    """
    held: list[int] = []
    due = time.monotonic() + SECONDS

    def hold(number: int, _: object) -> None:
        if number == signal.SIGINT and number in held:
            raise KeyboardInterrupt
        held.append(number)

    def tick() -> None:
        nonlocal due
        stop, now = ranks.anywhere(bool(held)), time.monotonic()
        if stop or now >= due:
            save()
            due = now + max(SECONDS, (time.monotonic() - now) / SHARE)
        if stop:
            ranks.wait()
            raise UnmixError("Stopped by a signal. The same command continues from here.")

    ours = threading.current_thread() is threading.main_thread()
    before = {
        number: signal.signal(number, hold)
        for number in (signal.SIGTERM, signal.SIGINT)
        if ours and signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield tick
    except OSError:
        held.clear()  # the job stops anyway, and must say that it could not save
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])
