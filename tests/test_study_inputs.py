"""Published data sets and users' own tables, read as pairs."""

import csv
import datetime
import json
from collections import Counter

import openpyxl
import pandas as pd
import pytest

from mindcraft_tl.studies.inputs import Reading, read_items, spooled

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
    return list(read_items(source, Reading(**options)))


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
        with spooled(source, Reading()) as spool:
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
        ("a.csv", b"text\na cat\n", "alone, with suggest"),
        ("a.csv", b"text,text,counterfactual\na,b,c\n", "2 columns are named 'text'"),
        ("a.csv", b"text,counterfactual\ncaf\xe9,tea\n", "not utf-8 text.*cp1252"),
        ("a.csv", b"text,counterfactual\na,a\n", "None of the input's 1 rows.*Row 2.*the same"),
        ("a.xlsx", b"text,counterfactual\n", "damaged"),
        ("a.parquet", b"PAR1", "damaged"),
        ("a.pkl", b"", "format is unknown"),
    ],
)
def test_bad_files(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message), spooled(tmp_path / name, Reading()):
        pass


def test_a_named_encoding_and_sheet(tmp_path):
    assert pairs(write_csv(tmp_path / "a.csv", [HEADER, *ROWS], "utf-16"), encoding="utf-16") == PAIRS
    book = write_book(tmp_path / "a.xlsx", old=[HEADER, ROWS[0]], new=[HEADER, *ROWS])
    assert pairs(book, sheet="new") == PAIRS
    with pytest.raises(ValueError, match="'old', 'new' all hold pairs"):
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
