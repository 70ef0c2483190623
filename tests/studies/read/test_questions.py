"""A row asks the question that its author meant: sets, foils, the field's layouts and endings."""

import json

import numpy as np
import pandas as pd
import pytest

import mindcraft_tl as mc
from mindcraft_tl.base.tables import open_table
from tests.studies.read.test_inputs import answers, contents, read, texts

FACT = {"prompt": "{} lies in", "subject": "Oslo", "target_true": {"str": "Norway"}, "target_new": {"str": "Peru"}}


def saved(rows, folder):
    """`rows` in every format, as pandas writes them."""
    frame = pd.DataFrame(rows)
    frame.to_json(folder / "a.jsonl", orient="records", lines=True)
    frame.to_parquet(folder / "a.parquet")
    frame.to_csv(folder / "a.csv", index=False)
    pd.read_parquet(folder / "a.parquet").to_csv(folder / "b.csv", index=False)  # NumPy's lists have no commas
    (folder / "a.json").write_text(json.dumps(rows[0] if len(rows) == 1 else rows, indent=2))
    return [rows, frame, *folder.iterdir()]


def test_sets_and_foils(tmp_path):
    rows = [{"clean": "a", "corrupt": "b", "answers": [" Paris"], "wrong_answers": [" Rome", " d'Or"]}]
    for source in saved(rows, tmp_path):
        (item,) = read(source)
        assert (item.answer, item.counterfactual_answer, item.foil) == (" Paris", None, [" Rome", " d'Or"])
    (item,) = read(rows, columns={"counterfactual_answer": "wrong_answers"})
    assert (item.answer, item.counterfactual_answer, item.foil) == (" Paris", [" Rome", " d'Or"], None)


def test_each_row_has_its_own_answers_however_late_they_begin():
    bare = {"text": "a", "counterfactual": "b"}
    rows = [bare] * 150 + [
        bare | {"answer": " x", "foil": " y"},
        bare | {"answer": " x", "counterfactual_answer": " z"},
    ]
    assert [(item.counterfactual_answer, item.foil) for item in read(rows)[-2:]] == [(None, " y"), (" z", None)]
    foiled, answered = (
        contents([row | {"x": " y"}], columns={role: "x"})
        for role, row in (("foil", bare | {"answer": " a"}), ("counterfactual_answer", bare | {"answer": " a"}))
    )
    assert foiled.answers != answered.answers


def test_an_answer_whose_partner_is_empty_is_not_passed_over():
    assert answers([{"clean": "a", "corrupt": "b", "answers": [" x"], "wrong_answers": []}]) == [(" x", None)]


def test_answers_beside_a_swap_are_not_two_replies():
    rows = [{"prompt": "The cat", "word": "cat", "replacement": "cats", "answer": " is", "wrong_answer": " are"}]
    assert (texts(rows), answers(rows)) == ([("The cat", "The cats")], [(" is", " are")])


def test_an_unquoted_closing_space_is_kept_for_an_answer_that_has_none(tmp_path):
    (tmp_path / "a.csv").write_text("text,counterfactual,answer,foil\nIt is ,It was ,here,gone\n")
    assert texts(tmp_path / "a.csv") == [("It is ", "It was ")]


@pytest.mark.parametrize("fact", [FACT | {"relation_id": "P17"}, [FACT | {"relation_id": "P17"}]], ids=["one", "list"])
def test_counterfact(fact, tmp_path):
    for source in saved([{"case_id": 7, "requested_rewrite": fact}], tmp_path):
        (item,) = read(source)
        assert (item.text, item.counterfactual) == ("Oslo lies in Norway.", "Oslo lies in Peru.")
        assert (item.id, item.group) == ("7", "P17")


def test_counterfact_bare_and_flattened(tmp_path):
    nested = [{"requested_rewrite": FACT}]
    flat = [FACT | {"target_true": "Norway", "target_new": " Peru"}]
    for source in [*saved(nested, tmp_path), pd.json_normalize(nested), [FACT], flat]:
        assert texts(source) == [("Oslo lies in Norway.", "Oslo lies in Peru.")]
    assert "no 'subject'" in read([{"requested_rewrite": FACT | {"subject": None}}])[0].problem


@pytest.mark.parametrize("text", ["requested_rewrite.prompt", "{requested_rewrite.prompt}"])
def test_dotted_names_and_no_literal_braces(text):
    rows = [{"requested_rewrite": FACT, "other": ["Lima"]}]
    columns = {"text": text, "word": "requested_rewrite.subject", "replacement": "other[0]"}
    columns |= {"answer": " {requested_rewrite.target_true.str}", "foil": "requested_rewrite.target_new.str"}
    assert texts(rows, columns=columns) == [("Oslo lies in", "Lima lies in")]
    assert answers(rows, columns=columns) == [(" Norway", "Peru")]
    with pytest.raises(ValueError, match="no column 'requested_rewrite.target_new.text'"):
        read(rows, columns=columns | {"foil": "requested_rewrite.target_new.text"})


def test_braces_in_any_other_table_are_text():
    rows = [{"prompt": "d = {}", "counterfactual": "d = []", "subject": "Python"}]
    assert texts(rows) == [("d = {}", "d = []")]


@pytest.mark.parametrize("start", [[], ["<|endoftext|>"]])
def test_causalgym(start, tmp_path):
    spans = {"base": [*start, "Tom", "", " left because"], "src": [*start, "Ann", "", " left because"]}
    for source in saved([spans | {"base_label": " he", "src_label": " she", "task": "gender"}], tmp_path):
        (item,) = read(source)
        assert (item.text, item.counterfactual, item.group) == ("Tom left because", "Ann left because", "gender")
        assert (item.answer, item.counterfactual_answer, item.foil) == (" he", " she", None)


def test_a_list_of_bare_words_is_not_run_together():
    assert "no spaces between" in read([{"base": np.array(["a", "cat"]), "src": ["a", "dog"]}])[0].problem


@pytest.mark.parametrize(
    ("given", "ending", "expected"),
    [
        (("He is tall.", "He is short."), ".", ("He is tall.", "He is short.")),
        (("He is tall.", "He is short"), ".", ("He is tall.", "He is short.")),
        (("He is tall. ", "He is short \n"), ".", ("He is tall.", "He is short.")),
        (("Is he in?", "Is she in?"), ".", ("Is he in?", "Is she in?")),
        (('He said "no."', 'He said "go."'), ".", ('He said "no."', 'He said "go."')),
        (("He is tall.", "He is short."), ". Then", ("He is tall. Then", "He is short. Then")),
        (("He is tall,", "He is short"), ", so", ("He is tall, so", "He is short, so")),
        (("He is ", "She is"), " very", ("He is very", "She is very")),
        (("他很高。", "他很矮"), "。", ("他很高。", "他很矮。")),
        (("what he had", "what we had"), " had", ("what he had had", "what we had had")),
        (("It is ", "It was\n"), "", ("It is ", "It was\n")),
    ],
)
def test_an_ending_is_not_doubled(given, ending, expected):
    assert texts([{"text": given[0], "counterfactual": given[1]}], ending=ending) == [expected]


def test_the_wording_of_a_reason_is_no_part_of_the_checksum(monkeypatch):
    rows = [{"text": "a cat", "word": word, "replacement": "dog"} for word in ("cat", "cow")]
    before = contents(rows).sha256
    monkeypatch.setattr("mindcraft_tl.base.swaps._not_found", lambda *_: ValueError("Other words."))
    assert read(rows)[1].problem == "Other words." and contents(rows).sha256 == before
    assert contents(rows[:1] * 2).sha256 != before


def test_an_unusable_row_has_its_group_unless_its_cells_have_slipped(tmp_path):
    (tmp_path / "a.csv").write_text("text,word,replacement,kind\na cat,cow,dog,pets\na, cat,cat,dog,pets\n")
    assert [item.group for item in read(tmp_path / "a.csv", columns={"group": "kind"})] == ["pets", ""]
    (item,) = read([{"sentence_good": "a", "sentence_bad": "a", "UID": "gaps"}])
    assert item.problem and item.group == "gaps"


@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_without_a_header(separator, encoding, tmp_path):
    text = "Capitals\r\nPeru|Lima\r\n|\r\nUnited States| Washington|\r\n".replace("|", separator)
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    with open_table(tmp_path / "a.txt", lambda names: 0) as table:
        assert dict(table.rows()) == {1: ["Capitals"], 2: ["Peru", "Lima"], 4: ["United States", "Washington"]}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"Clean": "a b", "corrupted": "a c", "answer": " x", "wrong_answer": " y", "note": 1},
            "text from `Clean`, counterfactual from `corrupted`, answer from `answer` and foil from `wrong_answer`",
        ),
        (
            {"sentence_good": "a b", "sentence_bad": "a c"},
            "the published layout with `sentence_good` and `sentence_bad`",
        ),
    ],
)
def test_a_study_says_what_it_read(row, expected, tiny_folder, tmp_path):
    mc.study(mc.load(tiny_folder("llama")), [row], tmp_path / "out", method="causal")
    (note,) = (note for note in mc.Study.load(tmp_path / "out").notes if note.startswith("Read 1 row, with"))
    assert note.endswith(f"{expected}.")
