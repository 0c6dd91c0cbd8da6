"""Labels from Neuronpedia's exports: a row for each explanation."""

import re
from collections.abc import Sequence
from pathlib import Path

from unmix.core.errors import UnmixError
from unmix.explanations.labels import LONGEST, NEURONPEDIA, Label, Labels
from unmix.inputs import files
from unmix.inputs.sources import Source


def read(given: str | Path | Sequence[str | Path], width: int) -> Labels:
    """From files, folders or globs. Of a latent's several explanations, the first is kept."""
    texts, sources = dict[int, str](), set[str]()
    for path in Source(given).paths:
        choose = files.columns(path, ["index", "description"], ["layer"])
        for number, row in enumerate(files.read_rows(path, choose), 1):
            index, text = (" ".join(str(row[k]).split()) for k in ("index", "description"))
            if row["description"] is None or not text:
                continue
            if not (whole := re.fullmatch(r"([0-9]{1,9})([.,]0+)?", index)):
                raise UnmixError(f"{path}, row {number}: the index '{index[:20]}' is no latent's.")
            if (latent := int(whole[1])) >= width:
                raise UnmixError(
                    f"{path}, row {number}, labels latent {latent}, and this dictionary's run "
                    f"from 0 to {width - 1}. Are these another dictionary's labels?"
                )
            texts.setdefault(latent, text[:LONGEST])
            sources |= {str(row["layer"]).strip()} if row.get("layer") else set()
    if len(sources) > 1:
        raise UnmixError(f"These labels mix dictionaries: {', '.join(sorted(sources)[:4])}.")
    if not texts:
        raise UnmixError("There are no labels in the files given as --labels.")
    return Labels.of(NEURONPEDIA, [Label(latent, texts[latent]) for latent in sorted(texts)])
