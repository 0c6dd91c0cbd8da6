"""What every command shares."""

import sys
from pathlib import Path
from typing import Annotated, Any

import cyclopts
from cyclopts import Parameter

import unmix
from unmix.chat.options import ChatOptions

app = cyclopts.App(
    name="unmix",
    help=unmix.__doc__,
    help_format="plaintext",  # the others import a parser, which takes a third of the time
    version=unmix.__version__,
    default_parameter=Parameter(negative=(), consume_multiple=True),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)

Flat = Parameter(name="*")
Json = Annotated[bool, Parameter(name="--json", help="Print one JSON object instead of tables.")]
Seed = Annotated[int, Parameter(help="Seeds every random choice.")]
Device = Annotated[
    str | None,
    Parameter(help="cpu, cuda or mps; cuda:0,cuda:1 spreads a model. Default: the best."),
]
Folder = Annotated[Path, Parameter(name="DIR", help="A run folder.")]
Out = Annotated[Path, Parameter(help="The run folder to write, or to continue.")]
Moved = Annotated[str | None, Parameter(help="Where the run's model is now, if it has moved.")]
MODEL = Parameter(help="A Hugging Face name or a folder.")
TEXT = Parameter(
    help="Files, folders or globs (txt, md, jsonl, json, csv, tsv, parquet; gzip too), "
    "or a hub data set as owner/name."
)
Asking = Annotated[ChatOptions, Parameter(name="*", group="With a language model as the judge")]
NewOut = Annotated[Path | None, Parameter(help="The folder to write. Default: under runs/.")]
Files = list[str] | None


def show(result: Any, as_json: bool) -> None:
    from rich.console import Console

    from unmix.core.display import FOLLOWS

    if FOLLOWS:
        return
    if as_json:
        print(result.to_json())
    else:
        result.show(Console(width=None if sys.stdout.isatty() else 130))
