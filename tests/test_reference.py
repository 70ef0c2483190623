"""The docstrings explain every public call, their examples fit the signatures, and docs/api.md is made from them."""

import ast
import dataclasses
import inspect
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import mindcraft_tl as mc
from mindcraft_tl.base.docstrings import SHARED, explained
from mindcraft_tl.show.result import Result

reference = SimpleNamespace(**runpy.run_path(Path(__file__).parents[1] / "docs/site/reference.py"))
LISTED = {name: reference.resolve(name) for names in reference.TOPICS.values() for name in names.split()}
CLASSES = {thing.__name__: thing for thing in LISTED.values() if inspect.isclass(thing)}
METHODS = {
    f"{title}.{name}": method
    for title, cls in CLASSES.items()
    for name, method in reference.public_methods(cls).items()
}
CONSTRUCTED = {"Swap": mc.Swap, "Foil": mc.Foil, "Method": mc.Method}
CALLABLES = {name: thing for name, thing in LISTED.items() if not inspect.isclass(thing)} | CONSTRUCTED | METHODS
CALLABLES["Result.to_latex"] = Result.to_latex
EXAMPLES = {name: thing for name, thing in (CLASSES | CALLABLES).items() if "Example" in reference.sections(thing)}
VARIABLES = {
    "tree": mc.ConceptTree,
    "hierarchy": mc.ConceptHierarchy,
    "flow": mc.ConceptFlow,
    "scores": mc.HeadScores,
    "lens": mc.Lens,
    "direction": mc.Direction,
    "study": mc.Study,
    "series": mc.Series,
}


def has_member(cls, name):
    return hasattr(cls, name) or (dataclasses.is_dataclass(cls) and name in cls.__dataclass_fields__)


def test_the_page_is_fresh():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.reference(), "Run docs/site/reference.py."


def test_the_page_has_every_public_name_and_no_library_paths():
    assert {name for name in LISTED if "." not in name} == set(mc.__all__)
    assert not re.findall(r"\b(?:typing|jaxtyping|collections|pandas|mindcraft_tl)\.\w+", reference.reference())


@pytest.mark.parametrize("name", CALLABLES)
def test_every_argument_and_result_is_explained(name):
    thing = CALLABLES[name]
    signature = inspect.signature(thing)
    arguments = [argument for argument in signature.parameters if argument != "self"]
    sections = reference.sections(thing)
    assert list(reference.entries(sections.get("Args", ""))) == arguments
    if arguments:
        assert "Example" in sections
        assert "Returns" in sections or signature.return_annotation is None


@pytest.mark.parametrize("name", CLASSES)
def test_listed_attributes_exist(name):
    attributes = reference.entries(reference.sections(CLASSES[name]).get("Attributes", ""))
    assert not [attribute for attribute in attributes if not has_member(CLASSES[name], attribute)]


def owner_of(node):
    """What stands before the dot of `node`, where that is `mc`, one of its classes or a variable of a known class."""
    before = ast.unparse(node.value)
    if before == "mc":
        return mc
    return CLASSES.get(before[3:]) if before.startswith("mc.") else VARIABLES.get(before)


def check_example(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Attribute) and owner_of(node):
            assert has_member(owner_of(node), node.attr), f"There is no {ast.unparse(node)}"
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and owner_of(node.func)):
            continue
        owner = owner_of(node.func)
        called = getattr(owner, node.func.attr, None)
        if called in (None, mc.Text):  # a missing name is met below; a `str` has no signature
            continue
        instance = [None] if inspect.isclass(owner) and inspect.isfunction(called) else []
        inspect.signature(called).bind(*instance, *node.args, **{keyword.arg: None for keyword in node.keywords})


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_fit_the_signatures(name):
    check_example(reference.example_code(EXAMPLES[name]))


@pytest.mark.parametrize("code", ["mc.stear(model)", "mc.lens(model)", "tree.rescore(t=1)", "flow.leafs"])
def test_a_wrong_example_is_noticed(code):
    with pytest.raises((AssertionError, TypeError)):
        check_example(code)


def test_shared_arguments_are_added_in_order_and_the_function_stays_itself():
    def measure(model, text, chat=False, fwd_hooks=()):
        """A summary.

        Args:
            text: One line,
                and another.
            chat: Its own.

        Returns:
            Nothing.
        """

    assert explained(measure) is measure
    sections = reference.sections(measure)
    assert (sections[""], sections["Returns"]) == ("A summary.", "Nothing.")
    assert list(reference.entries(sections["Args"]).items()) == [
        ("model", SHARED["model"]),
        ("text", "One line, and another."),
        ("chat", "Its own."),
        ("fwd_hooks", SHARED["fwd_hooks"]),
    ]
