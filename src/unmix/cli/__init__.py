"""The command line: flags in, one library call, a table out."""

import atexit
import gc
import signal
import sys

import cyclopts

from unmix.cli import causal, dictionaries, formats, geometry, probes, steering  # noqa: F401 - each adds its commands
from unmix.cli.app import app
from unmix.core.errors import UnmixError, printable


class _Terminated(KeyboardInterrupt):
    pass


def _terminate(*_: object) -> None:
    raise _Terminated


def main(arguments: list[str] | None = None) -> None:
    """Exit status: 0, 2 for a mistake in the input, 130 after Ctrl-C and 143 after SIGTERM."""
    atexit.register(gc.freeze)  # or Python spends a second on collecting what torch imported
    before = signal.signal(signal.SIGTERM, _terminate)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, exit_on_error=False, print_error=False)
    except (UnmixError, cyclopts.CycloptsError) as error:
        print(f"unmix: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt as stop:
        print("unmix: Stopped. The same command continues from here.", file=sys.stderr)
        sys.exit(143 if isinstance(stop, _Terminated) else 130)
    finally:
        signal.signal(signal.SIGTERM, before)
