"""A run folder: where each step's files live, and which settings made them."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock
import torch

import unmix
from unmix.core import ranks, store
from unmix.core.dictionary import FILE as DICTIONARY
from unmix.core.dictionary import Dictionary
from unmix.core.errors import UnmixError
from unmix.evals.agreement import agreements
from unmix.evals.scores import Evaluation
from unmix.explanations.labels import RULES, Labels
from unmix.explanations.selves import SelfExplanation, SelfExplanations
from unmix.inputs.activations import Cache, Captured
from unmix.inputs.corpus import Corpus
from unmix.inputs.model import Model
from unmix.inputs.sources import RUN_RECORD
from unmix.reports.results import Training
from unmix.studies.budget import Budget
from unmix.surveys.survey import FILE as SURVEY
from unmix.surveys.survey import Survey

MEMBERS = "dictionaries"
STUDIES = ("train", "probe", "steer", "patch", "attribute", "audit", "toy", "shapes")
MAX_FIRINGS = 2**24  # on held-out text, all in memory at once
_DIGESTS = ("model", "text", "heldout", "data", "validation", "dictionary", "direction")

Device = str | torch.device | None


@dataclass
class Record:
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    libraries: dict[str, dict[str, str]] = field(default_factory=dict)


class RunFolder:
    """Dictionaries trained together are run folders inside one `home`, whose tokens they share."""

    def __init__(self, path: str | Path) -> None:
        self.path = path = Path(path).expanduser()
        self.record, parent = path / RUN_RECORD, path.resolve().parent
        inside = parent.name == MEMBERS and (parent.parent / RUN_RECORD).exists()
        self.home: RunFolder = RunFolder(parent.parent) if inside else self
        self.tokens, self.cache = self.home.path / "tokens", self.home.path / "cache"
        self.survey_tokens, self.design = path / "survey-tokens", path / "comparison.json"
        self.checkpoint, self.reached = path / "checkpoint.safetensors", path / "reached.json"
        self.dictionaries = path / DICTIONARY, path / "baseline.safetensors"
        self.surveys = path / SURVEY, path / "baseline-survey.safetensors"
        self.training, self.evals = path / "training.json", path / "evals"
        self.metrics, self.tallies = path / "metrics.jsonl", path / "tallies"
        self.questions, self.misses = path / "questions", path / "misses"
        self.labels, self.replies = path / "labels", self.home.path / "replies"
        self.imported_labels = self.labels / "neuronpedia.json"
        self.self_explanations = path / "self-explanations.json"
        self.probing, self.monitoring = path / "probing.json", path / "monitoring.json"
        self.steering, self.result = path / "steering.json", path / "result.json"
        self.sides, self.report = path / "sides.json", path / "report.html"

    def member(self, name: str) -> "RunFolder":
        return RunFolder(self.path / MEMBERS / name)

    def check_writable(self) -> None:
        """Steps overwrite and delete their own files, so they never move in with other files."""
        if self.path.is_file():
            raise UnmixError(f"{self.path} is a file. Give --out a new folder.")
        if self.path.is_dir() and not self.record.exists():
            if any(not entry.name.startswith(".") for entry in self.path.iterdir()):
                raise UnmixError(f"{self.path} already holds other files. Give --out a new folder.")

    def require(self, file: Path, command: str) -> None:
        if not self.record.exists():
            raise UnmixError(f"{self.path} is not a run folder. `unmix run` makes one.")
        if self.probing.exists() or self.steering.exists() or self.result.exists():
            raise UnmixError(f"{self.path} holds no dictionary. `unmix run` makes one.")
        if (self.path / MEMBERS).exists() and "recipe" not in self.settings("train"):
            raise UnmixError(f"{self.path} holds many runs. Name one in {self.path / MEMBERS}.")
        if not file.exists():
            raise UnmixError(f"{self.path} has no {file.name} yet. Run `unmix {command}` first.")

    def require_shared(self, device: torch.device) -> None:
        """Ranks need the same files, and a GPU each."""
        ranks.require_own(device)
        if ranks.anywhere(not self.record.exists()):
            raise UnmixError(f"Some ranks cannot see {self.path}. It must be on shared storage.")

    def require_model(self) -> None:
        self.require(self.training, "train")
        if "model" not in self.settings("train"):
            raise UnmixError(
                f"{self.path} was trained on saved activations, and this needs a model."
            )

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the folder against other processes, and clear away what a killed one left."""
        if not ranks.leads():
            with _reporting(self.path):
                yield
            return
        self.check_writable()
        with _reporting(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self.path / ".lock", blocking=False, is_singleton=True):
                if not self.record.exists():
                    store.save_json(self.record, Record())
                for scratch in self.path.glob("*tokens/.shuffle-*"):
                    shutil.rmtree(scratch)
                yield

    def settings(self, step: str) -> dict[str, Any]:
        return store.load_json(self.record, Record).settings.get(step, {})

    def claim(self, step: str, settings: dict[str, Any], *, has_work: bool) -> None:
        """Record a step's settings. If it has work to lose, they must be the ones it had."""
        record, settings = store.load_json(self.record, Record), store.plain(settings)
        if not has_work:
            if record.settings.get(step) == settings and step == "eval":
                return  # a report is out of date only if it is older than the record
            record.settings[step] = settings
            libraries = {name: version(name) for name in ("torch", "transformers", "numpy")}
            record.libraries[step] = {"unmix": unmix.__version__, **libraries}
            store.save_json(self.record, record)
            return
        before = record.settings.get(step, {})
        if changes := [
            f"other {key}" if key in _DIGESTS else f"{key} {old}, not {new}"
            for key in {**settings, **before}
            if (old := before.get(key)) != (new := settings.get(key))
        ]:
            raise UnmixError(
                f"{self.path} holds a `{step}` made with {'; '.join(changes)}.\n"
                "Repeat its settings to continue it, or give --out a new folder."
            )

    def claim_study(self, step: str, settings: dict[str, Any], *, has_work: bool) -> None:
        """As `claim`, for a step that starts a folder. A folder holds one study."""
        for other in set(STUDIES) - {step}:
            if self.settings(other):
                raise UnmixError(
                    f"{self.path} belongs to `unmix {other}`. Give --out a new folder."
                )
        self.claim(step, settings, has_work=has_work)

    def claim_training(self, settings: dict[str, Any]) -> None:
        kept = self.checkpoint, self.dictionaries[0], *self.path.glob(f"{MEMBERS}/*/*.safetensors")
        self.claim_study("train", settings, has_work=(has_work := any(map(Path.exists, kept))))
        if not has_work and self.home is self:  # an abandoned start, perhaps with other settings
            shutil.rmtree(self.cache, ignore_errors=True)

    def load_survey(self) -> Survey | None:
        return Survey.load(self.path) if self.surveys[0].exists() else None

    def link(self, latent: int) -> str | None:
        """The address of a latent's page, if there is one."""
        ready = self.surveys[0].exists() and self.report.exists()
        return f"{self.report.resolve().as_uri()}#{latent}" if ready else None

    def budget(self) -> Budget:
        shared, n = self.home.settings("train"), Dictionary.load(self.path, "cpu").encoder.shape[1]
        return Budget(n, shared["width"], shared["tokens"], shared.get("context", 0))

    def surveyed_corpus(self) -> Corpus:
        """The survey's text."""
        return Corpus.open(self.survey_tokens if self.survey_tokens.exists() else self.tokens)

    def heldout(self, model: Model, cache: Cache | None = None) -> Captured:
        """The survey's held-out text: as much as the budget has, if its firings fit in memory."""
        trained = Training.load(self.training)
        limit = min(self.budget().heldout, int(MAX_FIRINGS / max(trained.settings.l0, trained.l0)))
        return Captured(model, [trained.origin.site], self.surveyed_corpus().heldout, limit, cache)

    def evaluations(self) -> list[Evaluation]:
        """The one asked for last comes first, with its agreement with the others."""
        found = [
            store.load_json(file, Evaluation) for file in self.latest_first("eval", self.evals)
        ]
        agreement = [a for e in found[1:] for a in agreements(found[0].tasks, e.judge, e.tasks)]
        return [replace(first, agreement=agreement) for first in found[:1]] + found[1:]

    def label_sets(self) -> list[Labels]:
        """Language models' labels, the latest first, and then the rules."""
        found = [
            store.load_json(file, Labels) for file in self.latest_first("explain", self.labels)
        ]
        return sorted(found, key=lambda labels: labels.author == RULES)

    def explained(self) -> dict[int, SelfExplanation]:
        path = self.self_explanations
        found = store.load_json(path, SelfExplanations).explanations if path.exists() else []
        return {one.latent: one for one in found}

    def latest_first(self, step: str, folder: Path) -> list[Path]:
        latest = self.settings(step).get("file")
        return sorted(folder.glob("*.json"), key=lambda file: (file.name != latest, file.name))

    def load_dictionaries(self, device: torch.device) -> list[Dictionary]:
        """The trained dictionary and its random baseline."""
        return [Dictionary.load(path, device) for path in self.dictionaries]

    def load_model(
        self, model: str | Path | Model | None, device: Device, *, whole: bool = True
    ) -> Model:
        """The model that the dictionary was trained on; `model` says where it is now."""
        self.require_model()
        origin = Training.load(self.training).origin
        assert origin.model
        until = [] if whole else [origin.site, origin.target]
        return Model.recorded(origin.model, origin.bos, model, device, until)


def model_for(given: str | Path | Model, device: Device, *saved: object) -> Model:
    """If one of `saved` is a dictionary's run folder, load with its precision and BOS rule."""
    files = (RunFolder(one).training for one in saved if isinstance(one, str | Path))
    for origin in (Training.load(file).origin for file in files if file.is_file()):
        if origin.model:
            return Model.of(given, device, dtype=getattr(torch, origin.model.dtype), bos=origin.bos)
    return Model.of(given, device)


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except filelock.Timeout:
        hint = "\nOnly run, train and survey share their work among ranks." * (ranks.launched() > 1)
        raise UnmixError(f"Another unmix process is working in {path}.{hint}") from None
    except OSError as error:
        raise UnmixError(
            f"Cannot work in {path}: {error}\nFix that, and the same command continues."
        ) from error
