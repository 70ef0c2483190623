"""At which layer does a language model tell two concepts apart?

The public API is what `__all__` lists; sub-modules are internal. Names load on first use, so importing is quick.
This is the one file of the package that is not exported from a notebook.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .discover.explore import explore
    from .discover.suggest import suggest_pairs
    from .evidence.additivity import additivity
    from .evidence.causal import causal_check
    from .evidence.comparison import compare, sweep
    from .evidence.controls import controls
    from .evidence.directions import concept_direction
    from .evidence.highlight import highlight
    from .evidence.probe import probe_check
    from .evidence.propagation import propagation
    from .evidence.relations import embedding_distance, sharpness
    from .evidence.stability import stability
    from .evidence.steering import steering_check
    from .model.loading import load
    from .model.spectra import Spectrum, value_spectrum
    from .trees.build import concept_tree
    from .trees.hierarchy import concept_hierarchy
    from .trees.paths import concept_paths
    from .trees.swaps import Swap
    from .trees.tree import ConceptTree

__all__ = [
    "ConceptTree",
    "Spectrum",
    "Swap",
    "additivity",
    "causal_check",
    "compare",
    "concept_direction",
    "concept_hierarchy",
    "concept_paths",
    "concept_tree",
    "controls",
    "embedding_distance",
    "explore",
    "highlight",
    "load",
    "probe_check",
    "propagation",
    "sharpness",
    "stability",
    "steering_check",
    "suggest_pairs",
    "sweep",
    "value_spectrum",
]

_HOMES = {
    "ConceptTree": "trees.tree",
    "Spectrum": "model.spectra",
    "Swap": "trees.swaps",
    "additivity": "evidence.additivity",
    "causal_check": "evidence.causal",
    "compare": "evidence.comparison",
    "concept_direction": "evidence.directions",
    "concept_hierarchy": "trees.hierarchy",
    "concept_paths": "trees.paths",
    "concept_tree": "trees.build",
    "controls": "evidence.controls",
    "embedding_distance": "evidence.relations",
    "explore": "discover.explore",
    "highlight": "evidence.highlight",
    "load": "model.loading",
    "probe_check": "evidence.probe",
    "propagation": "evidence.propagation",
    "sharpness": "evidence.relations",
    "stability": "evidence.stability",
    "steering_check": "evidence.steering",
    "suggest_pairs": "discover.suggest",
    "sweep": "evidence.comparison",
    "value_spectrum": "model.spectra",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
