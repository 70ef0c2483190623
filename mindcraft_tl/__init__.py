"""At which layer does a language model tell two concepts apart?

The public API is what `__all__` lists; sub-modules are internal. Names load on first use, so importing is quick.
This is the one file of the package that is not exported from a notebook.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .explorer.widget import explore
    from .flow.measure import concept_flow
    from .flow.result import ConceptFlow
    from .flow.inputs import Text
    from .evidence.verdicts import verdicts
    from .discover.suggest import suggest_pairs
    from .evidence.propagation import additivity
    from .evidence.causal import causal_check
    from .evidence.compare.build import compare
    from .evidence.controls import controls
    from .steering.directions import Direction, concept_direction
    from .evidence.variants import highlight
    from .evidence.probe import probe_check
    from .evidence.propagation import propagation
    from .evidence.relations import embedding_distance, sharpness
    from .evidence.stability import stability
    from .evidence.variants import sweep
    from .steering.check import steering_check
    from .lenses.accuracy import AnalogyScores
    from .lenses.analogies import analogies, analogy
    from .heads.sets import head_attention
    from .lenses.lens import HeadScores, find_heads
    from .heads.interventions import ablate_heads
    from .heads.interventions import patch_heads
    from .circuits.check import circuit_check
    from .steering.steer import steer
    from .lenses.lens import Lens, lens
    from .lenses.lens import LensTable
    from .heads.scan import scan_heads
    from .lenses.tree import LensTree, lens_tree
    from .model.load import load
    from .model.weights import Spectrum, value_spectrum
    from .checkpoints.result import Series
    from .checkpoints.run import series
    from .studies.result import Study
    from .studies.run import study
    from .trees.measure import concept_tree
    from .hierarchy.measure import concept_hierarchy
    from .hierarchy.result import ConceptHierarchy
    from .trees.method import Method
    from .trees.scores import concept_paths
    from .base.pairs import Foil
    from .base.swaps import Swap
    from .trees.result import ConceptTree

__all__ = [
    "AnalogyScores",
    "ConceptFlow",
    "ConceptHierarchy",
    "ConceptTree",
    "Direction",
    "Foil",
    "HeadScores",
    "Lens",
    "LensTable",
    "LensTree",
    "Method",
    "Series",
    "Spectrum",
    "Study",
    "Swap",
    "Text",
    "ablate_heads",
    "additivity",
    "analogies",
    "analogy",
    "causal_check",
    "circuit_check",
    "compare",
    "concept_direction",
    "concept_flow",
    "concept_hierarchy",
    "concept_paths",
    "concept_tree",
    "controls",
    "embedding_distance",
    "explore",
    "find_heads",
    "head_attention",
    "highlight",
    "lens",
    "lens_tree",
    "load",
    "patch_heads",
    "probe_check",
    "propagation",
    "scan_heads",
    "series",
    "sharpness",
    "stability",
    "steer",
    "steering_check",
    "study",
    "suggest_pairs",
    "sweep",
    "value_spectrum",
    "verdicts",
]

_HOMES = {
    "AnalogyScores": "lenses.accuracy",
    "ConceptFlow": "flow.result",
    "ConceptTree": "trees.result",
    "Direction": "steering.directions",
    "Foil": "base.pairs",
    "HeadScores": "lenses.lens",
    "Lens": "lenses.lens",
    "LensTable": "lenses.lens",
    "LensTree": "lenses.tree",
    "Method": "trees.method",
    "Series": "checkpoints.result",
    "Spectrum": "model.weights",
    "Study": "studies.result",
    "Swap": "base.swaps",
    "Text": "flow.inputs",
    "ablate_heads": "heads.interventions",
    "additivity": "evidence.propagation",
    "analogies": "lenses.analogies",
    "analogy": "lenses.analogies",
    "causal_check": "evidence.causal",
    "circuit_check": "circuits.check",
    "compare": "evidence.compare.build",
    "concept_direction": "steering.directions",
    "concept_flow": "flow.measure",
    "concept_hierarchy": "hierarchy.measure",
    "ConceptHierarchy": "hierarchy.result",
    "concept_paths": "trees.scores",
    "concept_tree": "trees.measure",
    "controls": "evidence.controls",
    "embedding_distance": "evidence.relations",
    "explore": "explorer.widget",
    "find_heads": "lenses.lens",
    "head_attention": "heads.sets",
    "highlight": "evidence.variants",
    "lens": "lenses.lens",
    "lens_tree": "lenses.tree",
    "load": "model.load",
    "patch_heads": "heads.interventions",
    "probe_check": "evidence.probe",
    "propagation": "evidence.propagation",
    "scan_heads": "heads.scan",
    "series": "checkpoints.run",
    "sharpness": "evidence.relations",
    "stability": "evidence.stability",
    "steer": "steering.steer",
    "steering_check": "steering.check",
    "study": "studies.run",
    "suggest_pairs": "discover.suggest",
    "sweep": "evidence.variants",
    "value_spectrum": "model.weights",
    "verdicts": "evidence.verdicts",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
