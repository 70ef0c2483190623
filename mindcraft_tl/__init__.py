"""At which layer does a language model tell two concepts apart?

The public API is what `__all__` lists; sub-modules are internal. Names load on first use, so importing is quick.
This is the one file of the package that is not exported from a notebook.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .model.loading import load
    from .model.spectra import Spectrum, value_spectrum
    from .trees.build import concept_tree
    from .trees.paths import concept_paths
    from .trees.swaps import Swap
    from .trees.tree import ConceptTree

__all__ = [
    "ConceptTree",
    "Spectrum",
    "Swap",
    "concept_paths",
    "concept_tree",
    "load",
    "value_spectrum",
]

_HOMES = {
    "ConceptTree": "trees.tree",
    "Spectrum": "model.spectra",
    "Swap": "trees.swaps",
    "concept_paths": "trees.paths",
    "concept_tree": "trees.build",
    "load": "model.loading",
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
