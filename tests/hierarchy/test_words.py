"""Words as people give them, and the article that each takes."""

import json

import openpyxl
import pandas as pd
import pytest

from mindcraft_tl.hierarchy.contexts import CONTEXTS, article, fill_in
from mindcraft_tl.hierarchy.words import read_words

PATHS = {"cat": ("pet",), "dog": ("pet",), "elm": ("tree",), "horse chestnut": ("tree",)}
GROUPS = {"pet": ["cat", "dog"], "tree": ["elm", "horse chestnut"]}
ROWS = [(word, path[0]) for word, path in PATHS.items()]
RECORDS = [{"word": word, "category": category} for word, category in ROWS]


@pytest.mark.parametrize(
    "source",
    [
        GROUPS,
        {name: tuple(words) for name, words in GROUPS.items()},
        {name: set(words) for name, words in GROUPS.items()},
        PATHS,
        dict(ROWS),
        ROWS,
        RECORDS,
        pd.DataFrame(RECORDS),
        pd.Series(dict(ROWS)),
    ],
)
def test_categories_in_python(source):
    assert read_words(source).categories == PATHS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("index.csv", ",category,word\n0,pet,cat\n1,pet,dog\n2,pet,\n3,tree,elm\n4,tree,horse chestnut\n5,tree,\n"),
        (
            "excel.csv",
            "\ufeffMy words;\r\n;\r\nWord;Class\r\ncat;pet\r\ndog; Pet\r\nelm;tree\r\nhorse chestnut;tree\r\n",
        ),
        ("merged.tsv", "group\tword\tnote\npet\tcat\tcommon\n\tdog\ntree\telm\n\thorse chestnut\nTotal\t4\n"),
        ("bare.csv", "pet,cat\npet,dog\ntree,elm\ntree,horse chestnut"),
        ("lists.csv", 'category,words\npet,"cat, dog"\ntree,elm,horse chestnut\n'),
        ("lines.txt", "# the pilot\npet: cat, dog\ntree: elm, horse chestnut\n"),
        ("headings.txt", "pet:\n- cat\n- dog\n\ntree:\n1. elm\n2. horse chestnut\n"),
        ("groups.json", json.dumps(GROUPS)),
        ("paths.json", json.dumps(PATHS)),
        ("records.jsonl", "\n".join(map(json.dumps, RECORDS))),
    ],
)
def test_categories_in_a_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    found = read_words(tmp_path / name)
    assert (found.words, found.categories) == (tuple(PATHS), PATHS)


def test_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Pilot"], [], ["word", "category"], *ROWS):
        book.active.append(row)
    book.save(tmp_path / "words.xlsx")
    assert read_words(str(tmp_path / "words.xlsx")).categories == PATHS


@pytest.mark.parametrize(
    "content",
    ["name\nnull\nword\n", "Words\nword \n\nname\nnull\nname", "word, null,name\n", "My list\n\nname\nnull\0\nword"],
)
def test_a_plain_list_keeps_words_that_look_like_headers(tmp_path, content):
    (tmp_path / "list.txt").write_text(content)
    assert read_words(tmp_path / "list.txt").words == ("name", "null", "word")


@pytest.mark.parametrize(("name", "words", "categories"), [("bless.csv", 200, 17), ("essli-2008.csv", 45, 9)])
def test_the_public_files(shared, name, words, categories):
    found = read_words(shared / "data/categories" / name)
    assert (len(found.words), len(found.categories), len(set(found.categories.values()))) == (words, words, categories)


def test_levels_run_from_coarse_to_fine(tmp_path):
    (tmp_path / "levels.csv").write_text("word,class,domain\ncat,pet,living\nelm,tree,living\nbus,road,made\n")
    nested = {"living": {"pet": ["cat"], "tree": ["elm"]}, "made": {"road": ["bus"]}}
    expected = {"bus": ("made", "road"), "cat": ("living", "pet"), "elm": ("living", "tree")}
    assert read_words(tmp_path / "levels.csv").categories == read_words(nested).categories == expected
    assert read_words(expected).categories == expected


def test_a_word_in_two_categories_keeps_what_they_share():
    found = read_words({"plant": {"fruit": ["plum", "olive"], "tree": ["olive"]}})
    assert found.categories["olive"] == ("plant",) and "'olive'" in found.notes[-1]


@pytest.mark.parametrize("content", ["Ding,Sorte\ncat,pet\ndog,pet\nelm,tree\noak,tree", "pet,tree\ncat,elm\ndog,oak"])
def test_a_table_that_could_mean_two_things_is_refused(tmp_path, content):
    (tmp_path / "odd.csv").write_text(content)
    with pytest.raises(ValueError, match=r"odd\.csv.*header 'word'"):
        read_words(tmp_path / "odd.csv")


@pytest.mark.parametrize(
    ("source", "message"),
    [({"pet": "cat", "tree": "oak"}, "not clear"), ("cat, dog", "no file"), (["cat", 7], "7 is not"), (7, "a list")],
)
def test_bad_words(source, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read_words(source)


def test_articles_follow_the_sound():
    phrases = "an owl,a ewe,an hour,a horse,a unicorn,an umbrella,a one-off,an onion,an MRI,a UFO,a ukulele,an 8"
    assert [f"{article(word)} {word}" for _, word in map(str.split, phrases.split(","))] == phrases.split(",")
    for context in (each for kind in CONTEXTS.values() for each in kind):
        assert " a owl" not in fill_in(context, "owl").text and " an cat" not in fill_in(context, "cat").text
