"""Prints the site's reference: the signature and docstring of each public name, drawn from the code by nbdev."""

import inspect
import re
import typing
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from nbdev.showdoc import show_doc

import mindcraft_tl as mc
from mindcraft_tl.show.result import Result

TOPICS = {
    "hierarchy": "Hierarchies",
    "trees": "Trees",
    "flow": "Flows",
    "circuits": "Circuits",
    "evidence": "Checks and experiments",
    "heads": "Heads",
    "lenses": "Lenses",
    "steering": "Steering",
    "studies": "Studies",
    "checkpoints": "Checkpoints",
    "model": "Models",
    "base": "Swaps and answers",
    "discover": "Suggested pairs",
    "explorer": "The explorer",
}
LISTED = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`]+`", (Path(__file__).parents[1] / "api.md").read_text()))))


def entry(thing: Any, title: str, level: int) -> str:
    """nbdev's own markdown, under our heading and with types by their short names."""
    body = show_doc(thing)._repr_markdown_().partition("```python")[2]
    signature, _, docstring = body.partition("```")
    signature = re.sub(
        r"\b(?:mindcraft_tl|collections|typing|jaxtyping|torch|pandas|matplotlib|os)(?:\.[a-z_]+)*\.", "", signature
    )
    return f"{'#' * level} {title} {{#{title}}}\n\n```python{signature}```{docstring}\n"


def members(cls: type) -> Iterator[str]:
    """The members that the overview lists, which makes them public, less those that all results share."""
    own = {name for base in cls.__mro__ if base is not Result for name in vars(base)}
    for name, member in inspect.getmembers(cls):
        if name not in LISTED or name.startswith("_") or name not in own:
            continue
        if isinstance(member, property | cached_property):
            getter = member.fget if isinstance(member, property) else member.func
            title = f"{cls.__name__}.{name}"
            yield f"#### {title} {{#{title}}}\n\nAn attribute. {inspect.getdoc(getter) or ''}\n"
        elif inspect.isroutine(member) and getattr(member, "__module__", "").startswith("mindcraft_tl"):
            yield entry(member, f"{cls.__name__}.{name}", 4)


def described(name: str, seen: set[type]) -> Iterator[str]:
    """A public name, and the class of its result where that has no public name of its own."""
    thing = getattr(mc, name)
    if inspect.isclass(thing):
        made_directly = not hasattr(thing, "to_frame")
        yield entry(thing, name, 3) if made_directly else f"### {name} {{#{name}}}\n\n{own_doc(thing)}\n"
        yield from members(thing)
        return
    yield entry(thing, name, 3)
    result = thing.__annotations__.get("return")
    ours = inspect.isclass(result) and not typing.get_origin(result) and result.__module__.startswith("mindcraft_tl")
    if ours and result.__name__ not in mc.__all__ and result not in seen:
        seen.add(result)
        yield from members(result)


def own_doc(cls: type) -> str:
    """Not the signature that a dataclass makes up for itself."""
    doc = inspect.cleandoc(cls.__doc__ or "")
    return "" if doc.startswith(f"{cls.__name__}(") else doc


def main() -> None:
    print("---\ntitle: Signatures and docstrings\ntoc-depth: 3\n---\n")
    print("Drawn from the code. The [overview](api.md) is shorter.\n")
    seen: set[type] = set()
    packages = {name: getattr(mc, name).__module__.split(".")[1] for name in mc.__all__}
    for package in sorted(set(packages.values()), key=list(TOPICS).index):
        print(f"## {TOPICS[package]}\n")
        for name in sorted(
            (name for name in packages if packages[name] == package), key=lambda name: name[0].isupper()
        ):
            print(*described(name, seen), sep="\n")


if __name__ == "__main__":
    main()
