"""How results show themselves, and how long jobs show their progress.

Users' text passes through here as plain text: never as markup or terminal control codes.
"""

import html
import io
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import rich.box
import rich.progress
import rich.table
from rich.console import Console
from rich.text import Text

from unmix.core import store
from unmix.core.errors import printable

T = TypeVar("T")

LOG_SECONDS = 60.0  # between lines of progress, where a bar cannot redraw itself
FOLLOWS = os.environ.get("RANK", "0") != "0"  # under torchrun, only the first process speaks

_errors = Console(stderr=True, force_jupyter=False, quiet=FOLLOWS)
_bars: list[rich.progress.Progress] = []


def note(text: str) -> None:
    """Tell the user something, on standard error."""
    _errors.print(Text(printable(text)), soft_wrap=True)


class _TimeLeft(rich.progress.ProgressColumn):
    """From the pace since the start: recent pace misleads, as training alternates with capture."""

    def render(self, task: rich.progress.Task) -> Text:
        done = task.completed - task.fields["resumed"]
        if task.finished or not (task.remaining and task.elapsed and done > 0):
            return Text()
        left = timedelta(seconds=round(task.elapsed * task.remaining / done))
        return Text(f"{left} left", "progress.remaining")


@contextmanager
def progress(what: str, total: float | None, done: float = 0) -> Iterator[Callable[[float], None]]:
    """A bar with the time left; yields the function that advances it. Bars may nest."""
    bar = rich.progress.Progress(
        rich.progress.TextColumn("{task.description:<22}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeElapsedColumn(),
        _TimeLeft(),
        console=_errors,
        refresh_per_second=2,
        redirect_stdout=False,
    )
    nested = bool(_bars)
    _bars.append(_bars[0] if nested else bar)
    bar = _bars[0]
    task = bar.add_task(what, total=total, completed=int(done), resumed=done)
    logged = time.monotonic()

    def advance(amount: float) -> None:
        nonlocal logged
        bar.advance(task, amount)
        if not (nested or _errors.is_interactive) and time.monotonic() - logged >= LOG_SECONDS:
            logged = time.monotonic()
            _errors.print(bar)

    try:
        if not nested:
            bar.start()
        yield advance
        bar.update(task, total=1, completed=1)
    finally:
        _bars.pop()
        if nested:
            bar.remove_task(task)
        else:
            bar.stop()


def track(items: Iterable[T], what: str, total: int) -> Iterator[T]:
    with progress(what, total) as advance:
        for item in items:
            yield item
            advance(1)


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()


class Result:
    """Base of frozen result dataclasses: they print as tables, in a notebook too, and give JSON."""

    def tables(self) -> list[Table]:
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        return store.plain(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1)

    def show(self, console: Console) -> None:
        for table in self.tables():
            console.print(Text("\n" + printable(table.title), "bold"), soft_wrap=True)
            drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
            for column in table.columns:
                drawn.add_column(Text(printable(column)), overflow="fold")
            for row in table.rows:
                drawn.add_row(*(Text(printable(cell)) for cell in row))
            if table.rows:
                console.print(drawn)
            for line in table.notes:
                console.print(Text(printable(line)))

    def __repr__(self) -> str:
        text = io.StringIO()
        self.show(Console(file=text, width=110, force_jupyter=False, force_terminal=False))
        return text.getvalue().strip()

    def _repr_html_(self) -> str:
        def tags(tag: str, cells: Iterable[str]) -> str:
            return "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells)

        return "".join(
            f"{tags('h4', [table.title])}<table><tr>{tags('th', table.columns)}</tr>"
            + "".join(f"<tr>{tags('td', row)}</tr>" for row in table.rows)
            + f"</table>{tags('p', table.notes)}"
            for table in self.tables()
        )


def link(report: Path | None, notes: Sequence[str] = ()) -> list[Table]:
    """The last of a result's tables, if it has a page."""
    return [Table(f"Report: {report.as_uri()}", [], [], notes)] if report else []


def cell(value: object, spec: str = "") -> str:
    return "n/a" if value is None else format(value, spec)
