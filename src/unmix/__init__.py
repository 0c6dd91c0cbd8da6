"""Find the features inside a language model and test whether they are real."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that `unmix --help` answers without importing torch.
_EXPORTS = {
    "causal.erasure": ["leace"],
    "causal.ioi": ["ioi"],
    "core.codes": ["Codes"],
    "core.dictionary": ["Dictionary"],
    "core.direction": ["Direction"],
    "core.edits": ["Ablate", "Add", "Apply", "Clamp", "Edit", "Erase", "Patch", "Splice"],
    "core.errors": ["UnmixError"],
    "core.site": ["Site"],
    "core.stats": ["Estimate"],
    "inputs.labelled": ["Labelled"],
    "inputs.model": ["Model"],
    "inputs.sources": ["Texts"],
    "judges.question": ["Judge", "Verdict"],
    "probes.monitor": ["Monitor"],
    "probes.probe": ["Probe"],
    "steering.levers": ["mean_difference"],
    "studies.export": ["export"],
    "studies.generate": ["generate"],
    "studies.importing": ["import_"],
    "studies.steer": ["steer"],
    "studies.attribute": ["attribute"],
    "studies.audit": ["audit"],
    "studies.patch": ["patch"],
    "studies.shapes": ["shapes"],
    "studies.toy": ["toy"],
    "studies.compare": ["compare"],
    "studies.demo": ["demo"],
    "studies.evaluate": ["evaluate"],
    "studies.explain": ["explain", "self_explain"],
    "studies.features": ["features"],
    "studies.monitor": ["monitor"],
    "studies.probe": ["probe"],
    "studies.scan": ["scan", "watch"],
    "studies.report": ["report"],
    "studies.run": ["run"],
    "studies.survey": ["survey"],
    "studies.train": ["train", "train_many"],
    "studies.write_pairs": ["write_pairs"],
    "surveys.survey": ["Survey"],
    "training.penalty": ["PenaltyRecipe"],
    "training.recipe": ["Outcome", "Recipe"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_MODULES)

if TYPE_CHECKING:
    from unmix.causal.erasure import leace as leace
    from unmix.causal.ioi import ioi as ioi
    from unmix.core.codes import Codes as Codes
    from unmix.core.dictionary import Dictionary as Dictionary
    from unmix.core.direction import Direction as Direction
    from unmix.core.edits import Ablate as Ablate
    from unmix.core.edits import Add as Add
    from unmix.core.edits import Apply as Apply
    from unmix.core.edits import Clamp as Clamp
    from unmix.core.edits import Edit as Edit
    from unmix.core.edits import Erase as Erase
    from unmix.core.edits import Patch as Patch
    from unmix.core.edits import Splice as Splice
    from unmix.core.errors import UnmixError as UnmixError
    from unmix.core.site import Site as Site
    from unmix.core.stats import Estimate as Estimate
    from unmix.inputs.labelled import Labelled as Labelled
    from unmix.inputs.model import Model as Model
    from unmix.inputs.sources import Texts as Texts
    from unmix.judges.question import Judge as Judge
    from unmix.judges.question import Verdict as Verdict
    from unmix.probes.monitor import Monitor as Monitor
    from unmix.probes.probe import Probe as Probe
    from unmix.steering.levers import mean_difference as mean_difference
    from unmix.studies.attribute import attribute as attribute
    from unmix.studies.audit import audit as audit
    from unmix.studies.compare import compare as compare
    from unmix.studies.demo import demo as demo
    from unmix.studies.evaluate import evaluate as evaluate
    from unmix.studies.explain import explain as explain
    from unmix.studies.explain import self_explain as self_explain
    from unmix.studies.export import export as export
    from unmix.studies.features import features as features
    from unmix.studies.generate import generate as generate
    from unmix.studies.importing import import_ as import_
    from unmix.studies.monitor import monitor as monitor
    from unmix.studies.patch import patch as patch
    from unmix.studies.probe import probe as probe
    from unmix.studies.report import report as report
    from unmix.studies.run import run as run
    from unmix.studies.scan import scan as scan
    from unmix.studies.scan import watch as watch
    from unmix.studies.shapes import shapes as shapes
    from unmix.studies.steer import steer as steer
    from unmix.studies.survey import survey as survey
    from unmix.studies.toy import toy as toy
    from unmix.studies.train import train as train
    from unmix.studies.train import train_many as train_many
    from unmix.studies.write_pairs import write_pairs as write_pairs
    from unmix.surveys.survey import Survey as Survey
    from unmix.training.penalty import PenaltyRecipe as PenaltyRecipe
    from unmix.training.recipe import Outcome as Outcome
    from unmix.training.recipe import Recipe as Recipe


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'unmix' has no attribute {name!r}")
    return getattr(import_module(f"unmix.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
