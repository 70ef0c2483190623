"""Every result's table as LaTeX, really compiled, and the meaning of each of its columns."""

import inspect
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import simulated
from explained import assert_explained
from typesetting import typeset

import mindcraft_tl as mc
from mindcraft_tl.show.prose import escape
from mindcraft_tl.show.result import Result
from mindcraft_tl.show.table import number, p_value, shown_columns
from mindcraft_tl.studies.groups import differences, group_tree

TEXT = "a red kite cost $5 or 10% in <s> today"
PAIRS = [("red", r"\input{x}"), ("$5", "$$_&#"), ("10%", "~^τ"), ("<s>", "[b]*"), ("kite", "bus")]
CONTEXTS = [f"{start} {{}} now" for start in ("a", "the", "one", "my")]


@pytest.fixture(scope="module")
def results(tiny_folder, tmp_path_factory):
    """One of each kind."""
    model = mc.load(tiny_folder("llama"))
    tree, causal = (mc.concept_tree(model, TEXT, PAIRS, method=method) for method in ("paper", "causal"))
    read = mc.concept_tree(model, "a $5 b", "$5/6%", method="read", answers=(" a", mc.Foil([" b", " c"])))
    words = {"%": ["$5", "50%", "7"], "_": ["a_b", "cat", "dog"]}
    hierarchy = mc.concept_hierarchy(model, ["a {} is", "the {} now"], words)
    prompts = ["a $5 b", "c $5 d"], ["a 6% b", "c 6% d"]
    kept = tmp_path_factory.mktemp("series")
    mc.series([tiny_folder("llama")], lambda each: mc.probe_check(each, CONTEXTS, "red/old"), kept, steps=[0])
    series = mc.Series.load(kept)
    flow = mc.concept_flow(model, *prompts, components="words")
    rows = [{"text": f"{n} red kites.", "word": "red", "replacement": "old", "group": "%_"[n % 2]} for n in range(24)]
    study = mc.study(model, rows, tmp_path_factory.mktemp("study"))
    direction, lens = mc.concept_direction(model, CONTEXTS, "red/old"), mc.lens(model, [(1, 0), (2, 3)])
    questions = [("a", "b", "c", "d"), ("c", "d", "e", "f"), ("e", "f", "a", "b"), ("a", "b", "e", "f")]
    return [
        *(tree, causal, study, direction, lens),
        *(study.survival(), study.tree(), study.differences(), study.compare(study.rescore(method="raw"))),
        *(check(model, tree) for check in (mc.stability, mc.causal_check, mc.propagation, mc.embedding_distance)),
        mc.controls(model, tree, n_bases=2, replacements=dict.fromkeys(tree.pairs, ["ox", "elk"])),
        mc.additivity(model, tree, tree.pairs[0], tree.pairs[4]),
        mc.sweep(tree, tau=[0.5, 0.99]),
        mc.steering_check(model, direction, ["our {} then"]),
        mc.probe_check(model, CONTEXTS, "red/old"),
        mc.split_check(model, hierarchy, tuple(words.values()), 1),
        hierarchy.place(model, ["9%", "a_c"]),
        *(hierarchy, hierarchy.agreement(), hierarchy.coarse_before_fine(), read, read.readers(model, 0, layers=1)),
        *(mc.compare({"a_1": each, "b%": each}) for each in (tree, flow, hierarchy)),
        mc.stability(model, tree, prefixes=["So. "]).variants,
        mc.steer(model, direction, ["a $5"], 1, [1], max_new_tokens=2),
        mc.circuit_check(model, [(1, 0), (2, "mlp")], *prompts, n_random=1),
        mc.find_heads(model, n_token=4, n_concept=4, entities=["ox", "elk", "cat", "dog"]),
        mc.lens_tree(model, TEXT, PAIRS, {"a_b": lens}, tau=0.5),
        mc.analogies(model, questions, {"raw": None, "a_b": lens}, controls=1),
        lens.read(model, "a $5", top=1),
        mc.verdicts(model, tree, n=0),
        flow,
        *(series, series.results[0]),
    ]


OTHER_TABLES = {  # with arguments that give other columns
    "best": [{}, {"query_words": False}],
    "component_frame": [{}, {"by_word": True}],
    **dict.fromkeys(["agreement", "statistics", "summary", "differences"], [{}]),
}


def tables(result):
    found = [result.table(), getattr(result, "skipped", None)]
    for name, calls in OTHER_TABLES.items():
        if callable(member := getattr(result, name, None)):
            found += [member(**arguments) for arguments in calls]
    return [each for each in found if isinstance(each, pd.DataFrame)]


def public_kinds(base=Result):
    """The last of each line of subclasses in the package."""
    kinds = [kind for kind in base.__subclasses__() if kind.__module__.startswith("mindcraft_tl")]
    return {last for kind in kinds for last in public_kinds(kind) or [kind] if not inspect.isabstract(last)}


def test_every_column_of_every_result_is_explained(results):
    for name in mc.__all__:
        getattr(mc, name)
    missing = [kind.__name__ for kind in public_kinds() - set(map(type, results))]
    assert not missing, f"Add one of each to `results`: {missing}"
    for result in results:
        assert_explained(result, *tables(result))


@pytest.mark.filterwarnings("ignore:pdfLaTeX cannot print")
def test_every_table_compiles(results, tmp_path):
    made = [result.to_latex(frame) for result in results for frame in tables(result)]
    made += [result.to_latex(caption=True, label=f"tab:{at}") + r"\clearpage" for at, result in enumerate(results)]
    assert not re.search(r"<NA>|\bnan\b|None|True|False|\de-\d", "".join(made))
    assert all(each.isascii() for each in made)
    typeset(tmp_path, "\n\n".join(made))


def test_any_character_compiles_and_signs_print_as_themselves(tmp_path):
    blocks = [range(0x250), range(0x370, 0x460), range(0x1E00, 0x1F00), range(0x2000, 0x2300), [0x4E2D, 0x1F600]]
    with pytest.warns(UserWarning, match="unicode=True"):
        everything = [escape(f"{chr(code)}a{chr(code)}") for block in blocks for code in block]
    assert escape("中 $", unicode=True) == r"中 \$"
    signs = [rf"a{sign}b" for sign in r"$%&#\{}<>|[]*!?@τ≤"] + ["a--b", r"\input{x}"]
    typeset(tmp_path, "\n\n".join([*map(escape, signs), r"\clearpage", " ".join(everything)]))
    if shutil.which("pdftotext"):
        printed = subprocess.check_output(["pdftotext", "-l", "1", "paper.pdf", "-"], cwd=tmp_path, text=True)
        assert printed.replace(" ", "").split()[: len(signs)] == signs


def test_a_long_table_of_long_names_fits_the_page_and_keeps_its_rows(tmp_path):
    sample = simulated.draw(np.random.default_rng(0), [(12, 3 + at % 7) for at in range(12)])
    names = np.array([f"determiner_noun_agreement_with_adjective_{name}" for name in sample.groups], object)
    result = differences(replace(sample, groups=names), None)
    latex = result.to_latex(result.to_frame()[["a", "b", "difference", "low", "high", "p_adjusted"]], caption="50%")
    assert latex.count(r"\raggedright") == 2 * 66 and latex.count(r"\toprule") > 1
    assert not re.search("Overfull|too large", typeset(tmp_path, latex))


def test_a_missing_layer_is_a_word_and_a_dash_has_its_reason(results):
    never, causal = results[0].rescore(tau=0.01, method="raw"), results[1]
    assert never.to_latex().count("inseparable") == list(never.branch_layers.values()).count(None) > 0
    shares = causal.measurement.shares * float("nan")
    assert "no effect" in replace(causal, measurement=replace(causal.measurement, shares=shares)).to_latex()
    assert "% A dash under solved: no answers were given." in causal.to_latex()
    groups = group_tree(simulated.draw(np.random.default_rng(0), [(3, 2), (40, 30)]), 0.5)
    few, late = groups.to_latex().splitlines()[-4:-2]
    assert few.count("textendash") == 2 and late.count("not reached") == 3


def test_digits():
    assert [number(value, 2) for value in (6.93889e-18, -1e-17, -0.00042, 0.0096, 1234.5)] == [
        *("0.00", "0.00", "−0.0004", "0.01", "1,234.50")
    ]
    assert [p_value(p) for p in (1e-300, 0.049996, 0.05004, 1.0)] == ["< 0.001", "0.049996", "0.050", "1.000"]
    frame = pd.DataFrame({"x": [12.3456, 0.5], "y": [0.012345, 0.002]})
    assert [column.cells for column in shown_columns(frame, {})] == [["12.3", "0.5"], ["0.0123", "0.0020"]]
    assert shown_columns(frame, {}, digits=3)[0].cells == ["12.346", "0.500"]


def test_what_to_latex_refuses(results):
    tree = results[0]
    with pytest.raises(TypeError, match="write_text"):
        tree.to_latex("table.tex")
    for options in ({"label": "tab:a"}, {"label": "a}b", "caption": True}, {"digits": -1}):
        with pytest.raises(ValueError, match=next(iter(options))):
            tree.to_latex(**options)


def test_cells_that_differ_only_in_spacing_look_different():
    frame = pd.DataFrame({"a": ["x y", "two  spaces"], "b": ["x  y", "x y "]})
    assert [column.cells for column in shown_columns(frame, {})] == [["x y", "two  spaces"], ["x␣␣y", "x y␣"]]


def test_a_table_of_nothing_but_empty_problems_keeps_that_column(results):
    assert "\nproblem " in results[0].to_latex(pd.DataFrame({"problem": ["", ""]}))
