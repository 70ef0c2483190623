"""Writes docs/api.md from the docstrings and from api-frame.md: ./run exec python docs/site/reference.py

A class's public attributes are those under `Attributes`. Its public methods are those whose docstring has a section
such as `Args` or `Example`, and those in `COMMON`. Types are written as the source has them, so the page
does not change with the versions of libraries.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import mindcraft_tl as mc
from mindcraft_tl.base.docstrings import SHARED
from mindcraft_tl.show.result import Result

PAGE = Path(__file__).parents[1] / "api.md"
FRAME = Path(__file__).with_name("api-frame.md")
COMMON = ("summary", "methods", "to_dict", "to_frame")
PUBLIC_NAMES = {"CopyingScores": "HeadScores", "HierarchyData": "ConceptHierarchy"}  # of two internal base classes

# A name with a module is a class that users get from a call, and that `mc` does not have.
TOPICS = {
    "Models": "load value_spectrum Spectrum concept_paths base.records.Run",
    "Trees": "concept_tree ConceptTree trees.readers.Readers Swap Foil Method suggest_pairs explore",
    "Hierarchies": """concept_hierarchy ConceptHierarchy hierarchy.tree.Parting hierarchy.tree.Split
        hierarchy.tree.Cluster hierarchy.structure.Structure hierarchy.agreement.Agreement
        hierarchy.agreement.CoarseBeforeFine hierarchy.placing.Placement""",
    "Flows and circuits": "concept_flow ConceptFlow Text circuit_check circuits.check.CircuitCheck",
    "Checks on a tree": """verdicts evidence.verdicts.Verdicts stability evidence.stability.Stability
        controls evidence.controls.Controls causal_check evidence.causal.CausalCheck
        additivity evidence.propagation.Additivity probe_check evidence.probe.Probe
        propagation evidence.propagation.Propagation highlight sweep evidence.variants.Variants
        embedding_distance sharpness evidence.relations.Relation""",
    "Comparisons": """compare evidence.compare.trees.TreeComparison evidence.compare.flows.FlowComparison
        evidence.compare.hierarchies.HierarchyComparison""",
    "Heads": "find_heads HeadScores scan_heads head_attention ablate_heads heads.interventions.Ablation patch_heads",
    "Lenses": "lens Lens LensTable lens_tree LensTree analogies AnalogyScores analogy",
    "Steering": """concept_direction Direction steer steering.steer.SteeredTexts
        steering_check steering.check.Steering split_check hierarchy.check.SplitCheck""",
    "Studies and checkpoints": "study Study series Series",
}


def resolve(name: str) -> Any:
    module, _, last = name.rpartition(".")
    return getattr(import_module(f"mindcraft_tl.{module}") if module else mc, last)


def sections(thing: Any) -> dict[str, str]:
    """The parts of a docstring by their headings. The opening one is under ""."""
    opening, *rest = re.split(r"\n\n(Args|Attributes|Returns|Example):\n", inspect.cleandoc(thing.__doc__ or ""))
    return {"": opening} | dict(zip(rest[::2], map(textwrap.dedent, rest[1::2]), strict=True))


def entries(section: str) -> dict[str, str]:
    """The `name: text` lines of a section."""
    return {name: one_line(text) for name, text in re.findall(r"(?m)^\**(\w+): (.*(?:\n .*)*)", section)}


def one_line(text: str) -> str:
    return " ".join(text.split())


def markdown(text: str) -> str:
    """A paragraph in which strings such as "read" are code, so that their quotes stay straight."""
    return re.sub(r'(`[^`]*`)|"[^"`]*"', lambda found: found[1] or f"`{found[0]}`", one_line(text))


def public_methods(cls: type) -> dict[str, Any]:
    """In the order of the source, without those that it inherits from a class with an entry of its own."""
    listed = {resolve(name) for names in TOPICS.values() for name in names.split()} - {cls}
    found: dict[str, Any] = {}
    for base in cls.__mro__:
        if base in listed or base is Result or not base.__module__.startswith("mindcraft_tl"):
            break
        for name in vars(base):
            member = getattr(cls, name, None)
            if name.startswith("_") or not (inspect.isfunction(member) or inspect.ismethod(member)):
                continue
            if name in COMMON or len(sections(member)) > 1:
                found.setdefault(name, member)
    return found


def parameters(thing: Any) -> list[inspect.Parameter]:
    """What a user passes. A class that only calls make takes nothing."""
    if inspect.isclass(thing) and "Args" not in sections(thing):
        return []
    return [parameter for parameter in inspect.signature(thing).parameters.values() if parameter.name != "self"]


def written_types(thing: Any) -> dict[str, str]:
    """The annotation of each argument, or of each field of a class."""
    types = {}
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]):
        if isinstance(node, ast.AnnAssign) and inspect.isclass(thing):
            types.setdefault(ast.unparse(node.target), ast.unparse(node.annotation))
        elif isinstance(node, ast.arg) and node.annotation:
            types.setdefault(node.arg, ast.unparse(node.annotation))
    for base, public in PUBLIC_NAMES.items():
        types = {name: annotation.replace(base, public) for name, annotation in types.items()}
    return types


def signature(name: str, thing: Any) -> str:
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters(thing)]
    line = f"{name}{inspect.Signature(bare)}".replace("=Ellipsis", "=...")
    return f"```python\n{line}\n```"


def argument_list(thing: Any) -> Iterator[str]:
    types = written_types(thing)
    explained = entries(sections(thing).get("Args", ""))
    shared = [name for name, text in explained.items() if text == SHARED.get(name)]
    lines = [
        f"- `{name}` (`{types[name]}`): {markdown(text)}" for name, text in explained.items() if name not in shared
    ]
    if shared:
        names = ", ".join(f"`{name}`" for name in shared)
        lines.append(f"- {names}: See the [shared arguments](#shared-arguments).")
    if lines:
        yield "\n".join(lines)


def described(name: str, thing: Any) -> Iterator[str]:
    """The paragraphs of one entry."""
    parts = sections(thing)
    if parameters(thing):
        yield signature(name, thing)
    yield from map(markdown, parts[""].split("\n\n"))
    yield from argument_list(thing)
    if "Attributes" in parts:
        yield "\n".join(f"- `.{name}`: {markdown(text)}" for name, text in entries(parts["Attributes"]).items())
    if "Returns" in parts:
        yield f"**Returns:** {markdown(parts['Returns'])}"
    if "Example" in parts:
        yield f"```python\n{example_code(thing)}\n```"


def example_code(thing: Any) -> str:
    return re.sub(r"(?m)^(>>>|\.\.\.) ", "", sections(thing)["Example"])


def class_members(cls: type) -> Iterator[str]:
    """A line for each method with no arguments of its own, and then an entry for each of the others."""
    lines = []
    longer = []
    for name, method in public_methods(cls).items():
        names = [parameter.name for parameter in parameters(method)]
        if names in ([], ["ax", "caption"]):
            call = f"{name}(*, ax=None, caption=True)" if names else f"{name}()"
            lines.append(f"- `.{call}`: {markdown(sections(method)[''])}".removesuffix(": "))
        else:
            longer += [f"#### {cls.__name__}.{name}", *described(name, method)]
    if lines:
        yield "\n".join(lines)
    yield from longer


def reference() -> str:
    paragraphs = [
        "### to_latex",
        *described("to_latex", Result.to_latex),
        '<a id="shared-arguments"></a>',
        "## Shared arguments",
        "These mean the same in every call that does not say otherwise.",
        "\n".join(f"- `{name}`: {markdown(text)}" for name, text in SHARED.items()),
    ]
    for topic, names in TOPICS.items():
        paragraphs.append(f"## {topic}")
        for name in names.split():
            thing = resolve(name)
            title = f"mc.{name}" if name in mc.__all__ else thing.__name__
            paragraphs += [f"### {title}", *described(title, thing)]
            if inspect.isclass(thing):
                paragraphs += class_members(thing)
    page = FRAME.read_text(encoding="utf-8").replace("<!-- The entries go here. -->", "\n\n".join(paragraphs))
    return f"# API reference\n\n<!-- Written by docs/site/reference.py from the docstrings. Do not edit. -->\n\n{page}"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
