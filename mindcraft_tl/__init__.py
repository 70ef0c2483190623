"""At which layer does a language model tell two concepts apart?

The public API is what `__all__` lists; sub-modules are internal. Names load on first use, so importing is quick.
This is the one file of the package that is not exported from a notebook.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .heads.accuracy import AnalogyScores
    from .heads.analogies import analogies, analogy
    from .heads.attention import head_attention
    from .heads.find import find_heads
    from .heads.interventions import ablate_heads, patch_heads
    from .heads.lens import Lens, lens
    from .heads.reading import LensTable
    from .heads.scan import scan_heads
    from .heads.scores import HeadScores
    from .heads.tree import LensTree, lens_tree
    from .model.loading import load
    from .model.spectra import Spectrum, value_spectrum
    from .trees.build import concept_tree
    from .trees.paths import concept_paths
    from .trees.swaps import Swap
    from .trees.tree import ConceptTree

__all__ = [
    "AnalogyScores",
    "ConceptTree",
    "HeadScores",
    "Lens",
    "LensTable",
    "LensTree",
    "Spectrum",
    "Swap",
    "ablate_heads",
    "analogies",
    "analogy",
    "concept_paths",
    "concept_tree",
    "find_heads",
    "head_attention",
    "lens",
    "lens_tree",
    "load",
    "patch_heads",
    "scan_heads",
    "value_spectrum",
]

_HOMES = {
    "AnalogyScores": "heads.accuracy",
    "ConceptTree": "trees.tree",
    "HeadScores": "heads.scores",
    "Lens": "heads.lens",
    "LensTable": "heads.reading",
    "LensTree": "heads.tree",
    "Spectrum": "model.spectra",
    "Swap": "trees.swaps",
    "ablate_heads": "heads.interventions",
    "analogies": "heads.analogies",
    "analogy": "heads.analogies",
    "concept_paths": "trees.paths",
    "concept_tree": "trees.build",
    "find_heads": "heads.find",
    "head_attention": "heads.attention",
    "lens": "heads.lens",
    "lens_tree": "heads.tree",
    "load": "model.loading",
    "patch_heads": "heads.interventions",
    "scan_heads": "heads.scan",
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
