"""`unmix monitor --score` and `--prompt`: a saved monitor on new text."""

import heapq
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from unmix.core import store
from unmix.core.display import progress
from unmix.core.errors import UnmixError
from unmix.core.stats import share
from unmix.inputs import files as tables
from unmix.inputs.label_files import Columns, existing, read_texts
from unmix.inputs.model import Model
from unmix.probes.monitor import Monitor, Scored, Watched
from unmix.reports.monitoring import Scan
from unmix.studies.folder import Device, RunFolder
from unmix.studies.options import SamplingOptions
from unmix.studies.probe import Sides


def scan(
    folder: str | Path,
    files: str | Path | Sequence[str | Path],
    *,
    column: str | None = None,
    out: str | Path | None = None,
    model: str | Path | Model | None = None,
    device: Device = None,
) -> Scan:
    """Score every text in some files, and write a line of JSON for each to `out`."""
    monitor = Monitor.load(folder, device)
    sides = RunFolder(folder).sides
    columns = (
        Columns(column) if column or not sides.exists() else store.load_json(sides, Sides).columns
    )
    paths = [existing(name) for name in ([files] if isinstance(files, str | Path) else files)]
    if not paths:
        raise UnmixError("There are no files to score.")
    for path in paths:
        if not list(islice(read_texts(path, columns), 1)):
            raise UnmixError(f"{path} is empty: it holds no text.")
    if out is None:
        name = store.file_name(paths[0].name, ([tables.digest(path) for path in paths], column))
        out = Path(folder).expanduser() / "scores" / f"{name}.jsonl"
    elif (out := Path(out).expanduser()).exists() or out.suffix.lower() != ".jsonl":
        raise UnmixError(
            f"With --score, --out must be a new file that ends in .jsonl, unlike {out}."
        )
    loaded, counts = monitor.probe.model(model, device), Counter[str]()

    def flagged(file: Any) -> Iterator[Scored]:
        for path in paths:
            for row, one in enumerate(monitor.scan(loaded, read_texts(path, columns)), 1):
                file.write(json.dumps({"file": path.name, "row": row, **vars(one)}) + "\n")
                counts["unscored" if one.score is None else "scored"] += 1
                counts["cut"] += one.score is not None and bool(one.problem)
                if one.flagged:
                    counts["flagged"] += 1
                    yield one

    try:
        with progress("Scoring", None), store.atomic(out) as scratch, scratch.open("w") as file:
            highest = heapq.nlargest(10, flagged(file), key=lambda one: one.score or 0)
    except OSError as error:
        raise UnmixError(f"Cannot write {out}: {error}") from error
    return Scan(
        out.resolve(),
        counts["scored"] + counts["unscored"],
        counts["flagged"],
        counts["unscored"],
        counts["cut"],
        share(counts["flagged"], counts["scored"]) if counts["scored"] else None,
        monitor.calibration,
        highest,
    )


def watch(
    folder: str | Path,
    prompt: Any,
    *,
    stop: bool = False,
    model: str | Path | Model | None = None,
    seed: int = 0,
    device: Device = None,
    **options: Any,
) -> Watched:
    """Continue a prompt under the folder's monitor. `options` are the sampling flags."""
    sampling, monitor = SamplingOptions(**options), Monitor.load(folder, device)
    loaded = monitor.probe.model(model, device)
    return monitor.generate(loaded, prompt, seed=seed, stop=stop, **vars(sampling))
