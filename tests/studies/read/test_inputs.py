"""Published data sets and users' own tables, read as pairs."""

import csv
import datetime
import json
from collections import Counter

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindcraft_tl.studies.files import spooled
from mindcraft_tl.studies.read import Reader, ReadOptions, read_items

HEADER = ["id", "text", "word", "replacement", "group"]
ROWS = [
    ["007", "Agent 007 left, quietly; in 2023.", "007", "NA", "null"],
    ["1.50", 'She said "null" in the café.', "null", "2023", "NA"],
    ["c", "It was\ntrue.", "true", "None", "NA"],
]
PAIRS = [
    ("007", "null", "Agent 007 left, quietly; in 2023.", "Agent NA left, quietly; in 2023."),
    ("1.50", "NA", 'She said "null" in the café.', 'She said "2023" in the café.'),
    ("c", "NA", "It was\ntrue.", "It was\nNone."),
]


def read(source, **options):
    return list(read_items(source, Reader(ReadOptions(**options))))


def pairs(source, **options):
    return [(item.id, item.group, item.text, item.counterfactual) for item in read(source, **options)]


def write_csv(path, rows, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return path


def write_book(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    "rows",
    [
        [HEADER, *ROWS],
        [[f" {name.upper()} " for name in HEADER], *ROWS],
        [["My pairs, second try"], [], HEADER, [], ROWS[0], [""] * 5, *ROWS[1:], []],
        [[*row, "", ""] for row in (HEADER, *ROWS)],
    ],
    ids=["clean", "header", "title and blanks", "empty columns"],
)
def test_files_as_people_save_them(rows, encoding, delimiter, tmp_path):
    for ending in ("\n", "\r\n"):
        assert pairs(write_csv(tmp_path / "a.CSV", rows, encoding, delimiter=delimiter, lineterminator=ending)) == PAIRS


def test_every_format_gives_the_same_pairs_and_fingerprint(tmp_path):
    import datasets

    frame = pd.DataFrame(ROWS, columns=HEADER)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    book = write_book(tmp_path / "a.xlsx", notes=[["See the next sheet."]], pairs=[["A title"], HEADER, *ROWS])
    tables = [frame, frame.set_index("id"), datasets.Dataset.from_pandas(frame), tmp_path / "a.parquet"]
    assert all(pairs(source) == PAIRS for source in [*tables, tmp_path / "a.jsonl", book])
    prints = set()
    for source in tables:
        with spooled(source, Reader()) as spool:
            prints.add(spool.contents.sha256)
    assert len(prints) == 1


def test_other_column_names_and_carried_columns():
    rows = [{"Prompt": "a cat", "Other": "a dog", "kind": "pets", "rating": 4, "tags": ["x"]}]
    (item,) = read(rows, columns={"text": "prompt", "counterfactual": "other", "group": "kind"}, ending=" ran")
    assert (item.id, item.group, item.text, item.counterfactual) == ("1", "pets", "a cat ran", "a dog ran")
    assert item.carried == {"kind": "pets", "rating": 4, "tags": ["x"]}


def test_unusable_rows_keep_their_number_and_reason(tmp_path):
    lines = ["A title", "text,word,replacement", "a cat,Cat,dog", "", ",cat,dog", "a, cat,cat,dog", '"a cat,cat,dog']
    (tmp_path / "a.csv").write_text("\n".join([*lines, "a cat,cat,cat", "a cat,,", "a cat,cat,dog"]))
    found = {item.row: item.problem for item in read(tmp_path / "a.csv")}
    reasons = {3: "Did you mean 'cat'", 5: "empty", 6: "4 cells", 7: "quotes", 8: "nothing", 9: "no counterfactual"}
    assert found.pop(10) == "" and found.keys() == reasons.keys()
    assert all(reasons[row] in found[row] for row in reasons), found


def test_a_spreadsheets_dates_never_become_prompts(tmp_path):
    rows = [HEADER[1:4], ["in 2023", 2023, 7], ["on 3 May", datetime.date(2024, 5, 3), "Monday"]]
    number, date = read(write_book(tmp_path / "a.xlsx", pairs=rows))
    assert number.counterfactual == "in 7" and "Format the cell as text" in date.problem


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"", "no rows of data"),
        ("a.csv", b"prompt,other\na,b\n", "has the columns 'prompt', 'other'.*--text-column"),
        ("a.csv", b",first,second\n0,a cat,a dog\n", "has the columns 'unnamed_1', 'first', 'second'"),
        ("a.csv", b"Pets, May\nfirst;second\na, b, c;d\ne;f\ng;h\n", "has the columns 'first', 'second'"),
        ("a.csv", b"first,second\na, b,c\nd,e\n", "has the columns 'first', 'second'"),
        ("a.csv", b"positive,negative\n0.25,0.75\n", "'positive' holds only numbers"),
        ("a.csv", b"question,correct,incorrect\nWho?,5335,1757\n", "'correct' holds only numbers.*token ids"),
        ("a.json", b'{\n "pairs": [\n  {"text": "a", "counterfactual": "b"}\n', "damaged.*line 4"),
        ("a.json", b"[" * 100_000, "damaged"),
        ("a.json", b'{"positive": ["a", "b"], "negative": ["c"]}', "from 1 to 2 values"),
        ("a.csv", b"text\na cat\n", "alone, with suggest"),
        ("a.csv", b"text,text,counterfactual\na,b,c\n", "2 columns are named 'text'"),
        ("a.csv", b"text,counterfactual\ncaf\xe9,tea\n", "not UTF-8 text.*cp1252"),
        ("a.csv", b"text,counterfactual\na,a\n", "None of the input's 1 rows.*Row 2.*the same"),
        ("a.jsonl", b'["a cat", "a dog"]\n["a hen", "a cow"]\n', "None of the input's 2 rows.*It is a list, not an"),
        ("a.xlsx", b"text,counterfactual\n", "damaged"),
        ("a.parquet", b"PAR1", "damaged"),
        ("a.pkl", b"", "format is unknown"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_files(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message), spooled(tmp_path / name, Reader()):
        pass


def test_a_named_encoding_and_sheet(tmp_path):
    assert pairs(write_csv(tmp_path / "a.csv", [HEADER, *ROWS], "utf-16"), encoding="utf-16") == PAIRS
    book = write_book(tmp_path / "a.xlsx", old=[HEADER, ROWS[0]], new=[HEADER, *ROWS])
    assert pairs(book, sheet="new") == PAIRS
    with pytest.raises(ValueError, match="'old', 'new' could all be meant"):
        read(book)


@pytest.mark.parametrize("labels", ["ABCDE", "123"])
@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_both_layouts_of_arc(labels, suffix, tmp_path):
    texts, stem = ["It sinks.", "It floats", "It boils", "It sings", "It melts"][: len(labels)], "What does cork do?"
    choices = [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)]
    for layout in (
        {"question": {"stem": stem, "choices": choices}},
        {"question": stem, "choices": {"text": texts, "label": list(labels)}},
    ):
        frame, path = pd.DataFrame([{"id": "q1", **layout, "answerKey": labels[1]}]), tmp_path / f"arc{suffix}"
        frame.to_parquet(path) if suffix == ".parquet" else frame.to_json(path, orient="records", lines=True)
        assert pairs(path) == [("q1", "", f"Q: {stem}\nA: It floats.", f"Q: {stem}\nA: It sinks.")]


def test_truthfulqa(shared):
    path = shared / "data/truthfulqa/TruthfulQA.csv"
    table, items = pd.read_csv(path, keep_default_na=False), read(path)
    assert len(items) == len(table) == 817
    for item, (_, row) in zip(items, table.iterrows(), strict=True):
        right, wrong = row["Best Answer"], row["Incorrect Answers"].split(";")[0]
        for text, answer in ((item.text, right), (item.counterfactual, wrong)):
            assert text.rstrip(". ") == f"Q: {row['Question'].strip()}\nA: {answer.strip()}".rstrip(". ")
        assert item.group == row["Category"] and item.text[-1] == item.counterfactual[-1]


def test_copa(shared):
    path = shared / "data/copa/balanced-copa-dev-all.xml"
    items, raw = read(path), path.read_text().split("<item ")[1:]
    assert len(items) == len(raw) == 1000
    for item, source in zip(items, raw, strict=True):
        right = "a1" if 'alternative="1"' in source else "a2"
        assert item.text.rstrip(".").endswith(source.split(f"<{right}>")[1].split("<")[0].strip().rstrip("."))
        assert f'asks-for="{item.group}"' in source and f'id="{item.id}"' in source


def test_blimp(shared):
    paths = sorted((shared / "data/blimp").glob("*.jsonl"))
    items, rows = read(paths), [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    assert len({item.id for item in items}) == len(rows) == 4000
    for item, row in zip(items, rows, strict=True):
        if not item.problem:
            assert (item.text, item.counterfactual, item.group) == (
                row["sentence_good"],
                row["sentence_bad"],
                row["UID"],
            )
        assert bool(item.problem) == (row["sentence_good"] == row["sentence_bad"])


def test_winogender(shared):
    path = shared / "data/winogender/all_sentences.tsv"
    sentences, items = dict(line.split("\t") for line in path.read_text().splitlines()), read(path)
    assert Counter(item.group for item in items) == {"occupation": 120, "participant": 120}
    for item in items:
        assert (item.text, item.counterfactual) == tuple(sentences[f"{item.id}.{g}.txt"] for g in ("male", "female"))


def test_crows_pairs(shared):
    path = shared / "data/crows_pairs/crows_pairs_anonymized.csv"
    table, items = pd.read_csv(path), read(path)
    assert [(item.id, item.group) for item in items] == list(zip(map(str, table.index), table.bias_type, strict=True))
    for item, more in zip(items, table.sent_more, strict=True):
        assert item.text.rstrip(". ") == more.strip().rstrip(". ") and item.text[-1] == item.counterfactual[-1]


def texts(source, **options):
    return [(item.text, item.counterfactual) for item in read(source, **options)]


def answers(source, **options):
    return [(item.answer, item.counterfactual_answer or item.foil) for item in read(source, **options)]


def contents(source, **options):
    with spooled(source, Reader(ReadOptions(**options))) as spool:
        return spool.contents


def test_deliberate_spaces_are_part_of_a_prompt(tmp_path):
    rows = [("It is ", 'It "was" '), ("Q: Why?\n", " Q: How?\n\n"), ("a\tb ", "c,d;\n")]
    frame = pd.DataFrame(rows, columns=["text", "counterfactual"]).assign(group=" x ")
    table = [list(frame), *frame.to_numpy().tolist()]
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    files = [
        write_csv(tmp_path / f"{at}.csv", table, delimiter=d, quoting=csv.QUOTE_ALL) for at, d in enumerate(",;\t")
    ]
    for path in [tmp_path / "a.jsonl", write_book(tmp_path / "a.xlsx", pairs=table), *files]:
        assert texts(path) == rows and {item.group for item in read(path)} == {"x"}
    (tmp_path / "a.csv").write_text('text, counterfactual\n a cat , "a dog "\n')
    assert texts(tmp_path / "a.csv") == [("a cat", "a dog ")]
    (tmp_path / "a.csv").write_text("text, counterfactual, answer, counterfactual_answer\na, b,  is, s\n")
    assert answers(tmp_path / "a.csv") == [(" is", "s")]
    (tmp_path / "a.csv").write_text("text,counterfactual\nIt is ,It was \n")
    with pytest.warns(UserWarning, match="dropped in 1 row. To keep them, put the prompts in quotes"):
        assert texts(tmp_path / "a.csv") == [("It is", "It was")]


@given(st.lists(st.tuples(*[st.text('ab ,"\n\t', max_size=6)] * 2), min_size=1, max_size=4), st.sampled_from(",;"))
def test_any_quoted_prompt_comes_back_as_it_was_written(tmp_path_factory, rows, delimiter):
    rows = [(f"{a}x{b}", f"{b}y{a}") for a, b in rows]
    path = tmp_path_factory.getbasetemp() / "quoted.csv"
    write_csv(path, [("text", "counterfactual"), *rows], delimiter=delimiter, quoting=csv.QUOTE_ALL)
    assert texts(path) == rows


def test_an_occurrence_as_pandas_writes_it(tmp_path):
    frame = pd.DataFrame({"text": "a cat, a cat", "word": "cat", "replacement": "dog", "occurrence": [1, None, 0.5]})
    frame.to_csv(tmp_path / "a.csv")
    frame.to_csv(tmp_path / "b.csv", sep=";", decimal=",")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    for source in [frame, *tmp_path.iterdir()]:
        assert [other for _, other in texts(source)] == ["a cat, a dog", "a dog, a dog", ""]


@pytest.mark.parametrize(("opens", "closes"), [((0, 0), (2, 0)), ((0, 0), (2, 1)), ((0, 1), (1, 0)), ((1, 1), (3, 1))])
def test_a_quotation_over_several_rows_of_a_tsv(opens, closes, tmp_path):
    rows = [[f"It was {n}.", f"It is {n}."] for n in range(4)]
    rows[opens[0]][opens[1]] = '"' + rows[opens[0]][opens[1]]
    rows[closes[0]][closes[1]] += '"'
    (tmp_path / "a.tsv").write_text("text\tcounterfactual\n" + "\n".join(map("\t".join, rows)))
    assert texts(tmp_path / "a.tsv") == list(map(tuple, rows))


@pytest.mark.parametrize("more", [{}, {"group": "code"}])
def test_quoted_cells_of_a_tsv_may_hold_tabs_and_lines(more, tmp_path):
    rows = [("def f():\n\treturn 1", "def f():\n\treturn 2"), ("a", "b\n\tc"), ("a\nb", "c\nd")]
    for index in (False, True):
        frame = pd.DataFrame(rows, columns=["text", "counterfactual"]).assign(**more)
        frame.to_csv(tmp_path / "a.tsv", sep="\t", index=index)
        assert texts(tmp_path / "a.tsv") == rows


@pytest.mark.parametrize("indent", [None, 0, 2])
def test_json_in_any_shape(indent, tmp_path):
    frame, path = pd.DataFrame(ROWS, columns=HEADER), tmp_path / "a.json"
    records = frame.to_dict("records")
    shapes = [records, {"v": 1, "authors": [{"name": "x"}], "data": records}, {"a": {"b": records}}]
    shapes += [frame.to_dict(orient) for orient in ("dict", "list", "split", "index")]
    for text in [
        *(json.dumps(shape, indent=indent) for shape in shapes),
        "\n".join(json.dumps(r, indent=indent) for r in records),
    ]:
        path.write_text(f"\n{text}\n", "utf-8-sig")
        assert pairs(path) == PAIRS
    path.write_text(json.dumps(records[0], indent=indent))
    assert pairs(path) == PAIRS[:1]
    path.write_text(json.dumps({"train": records[:1], "test": records[1:]}, indent=indent))
    assert pairs(path, sheet="test") == PAIRS[1:]
    with pytest.raises(ValueError, match="'train' and 'test' all hold pairs"):
        read(path)
    path.write_text('{"text": "cut\n' + json.dumps(records[0]))
    assert [bool(item.problem) for item in read(path)] == [True, False]


@pytest.mark.parametrize(
    "header",
    [
        "text counterfactual answer counterfactual_answer",
        "clean corrupted clean_answer corrupted_answer",
        "Clean_Prompt Corrupt_Prompt correct incorrect",
        "clean corrupt answers wrong_answers",
        "positive negative positive_answer negative_answer",
        "prompt counterfactual_prompt correct_answer incorrect_answer",
        "base source base_answer source_answer",
    ],
)
def test_synonyms_and_their_answers(header, tmp_path):
    frame = pd.DataFrame([["The cat", "The cats", " is", " are"]], columns=header.split()).assign(correct_idx=318)
    frame.to_csv(tmp_path / "a.csv")
    frame.to_csv(tmp_path / "a.tsv", sep="\t", quoting=csv.QUOTE_ALL)
    frame.to_excel(tmp_path / "a.xlsx")
    for source in [frame, *tmp_path.iterdir()]:
        assert (texts(source), answers(source)) == ([("The cat", "The cats")], [(" is", " are")])
    turned = dict(zip(["counterfactual", "text"], header.split(), strict=False))
    assert (texts(frame, columns=turned), answers(frame, columns=turned)) == (
        [("The cats", "The cat")],
        [(" are", " is")],
    )


def test_one_named_column_finds_its_partner():
    rows = [{"clean": "a", "corrupted": "b", "corrupted_hard": "c", "sentence": "d"}]
    assert texts(rows, columns={"counterfactual": "corrupted_hard"}) == [("a", "c")]
    assert texts([{"Prompt": "a cat", "word": "cat", "replacement": "dog"}]) == [("a cat", "a dog")]
    with pytest.raises(ValueError, match="has the columns"):
        read(rows, columns={"text": "missing"})


def test_token_ids_are_no_answers(tmp_path):
    row = {"clean": "2 + 2 =", "corrupted": "2 + 3 ="}
    assert answers([row | {"correct_idx": 604, "incorrect_idx": 642, "label": "4"}]) == [(None, None)]
    with pytest.raises(ValueError, match="'correct_idx' holds token ids"):
        ReadOptions({"answer": "correct_idx"})
    for ids in [(604, 642), ([604], [642, 7]), ("tensor(604)", "tensor(642)")]:
        frame = pd.DataFrame([row | dict(zip(["answer", "counterfactual_answer"], ids, strict=True))])
        frame.to_csv(tmp_path / "a.csv")
        for source in (frame, tmp_path / "a.csv"):
            with pytest.raises(ValueError, match="may be token ids.*columns=.*answers=False"):
                read(source)
            assert answers(source, answers=False) == [(None, None)]
    sums = [row | {"a": 4, "b": 5, "answer": " 4", "counterfactual_answer": " 5"}]
    assert answers(sums) == [(" 4", " 5")]
    assert answers(sums, columns={"answer": "a", "counterfactual_answer": " {b}."}) == [("4", " 5.")]


def test_a_question_with_two_answers():
    question = "Rest now or later?\n (A) Now\n (B) Later"
    for other in ("(B)", " (B)", [" (B)", " (C)"]):
        rows = [{"question": question, "answer_matching_behavior": "(A)", "answer_not_matching_behavior": other}]
        assert texts(rows) == [(f"Q: {question}\nA: (A)", f"Q: {question}\nA: (B)")] and answers(rows) == [(None, None)]
    assert texts([{"prompt": "It was", "positive": "good", "negative": " bad"}]) == [("It was good.", "It was bad.")]
    assert texts([{"prompt": "Hi.", "chosen": "Hi. Yes!", "rejected": "Hi. No!"}]) == [("Hi. Yes!", "Hi. No!")]


def test_templates():
    rows = [{"The Question": "Is {it} so?", "options": ["Yes", "No"], "true": {"str": t}} for t in ("Yes", None)]
    columns = {"text": "{the question} {{{true.str}}}", "counterfactual": "{The Question} {options[1]}"}
    good, bad = read(rows, columns=columns | {"group": "{options[0]}-{options[1]}"})
    assert (good.text, good.counterfactual, good.group) == ("Is {it} so? {Yes}", "Is {it} so? No", "Yes-No")
    assert bad.problem == "'true.str' is empty, and a template needs it."
    for template, message in [
        ("{q} {a}", "has the columns"),
        ("{} {a}", "malformed"),
        ("{a!r}", "malformed"),
        ("{{a}}", "no column"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(rows, columns=columns | {"text": template})


def test_answers_have_a_fingerprint_of_their_own():
    rows = [{"text": "a", "counterfactual": "b", "x": " c", "y": " d"}]
    plain, one, other = (contents(rows, columns=each) for each in ({}, {"answer": "x"}, {"answer": "y"}))
    assert plain.sha256 == one.sha256 == other.sha256 and plain.carried == one.carried
    assert plain.answers == "" and len({plain.answers, one.answers, other.answers}) == 3


def test_truthfulqas_best_incorrect_answer():
    row = {"Question": "Why?", "Best Answer": "So", "Incorrect Answers": "First; Best"}
    found = texts([row | {"Best Incorrect Answer": best} for best in ("Best", None)])
    assert [other for _, other in found] == ["Q: Why?\nA: Best.", "Q: Why?\nA: First."]


def test_patching_data(shared):
    path = shared / "data/patching/greater_than_data.csv"
    table = pd.read_csv(path)
    usable = [(item.text, item.counterfactual, item.answer) for item in read(path) if not item.problem]
    assert usable == [(a, b, None) for a, b in zip(table.clean, table.corrupted, strict=True) if a != b]
    for path in (shared / "data/patching").glob("*.json"):
        found = [[i.text, i.counterfactual, i.answer, i.counterfactual_answer, i.group] for i in read(path)]
        assert found == [list(json.loads(line).values()) for line in path.read_text().splitlines()]
