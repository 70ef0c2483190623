"""Words as people give them, and the article that each takes."""

import json
from itertools import chain, count

import openpyxl
import pandas as pd
import pytest

import mindcraft_tl as mc
from mindcraft_tl.cli.main import main
from mindcraft_tl.hierarchy.contexts import CONTEXTS, article, fill_in
from mindcraft_tl.hierarchy.words import read_words

PATHS = {"cat": ("pet",), "dog": ("pet",), "elm": ("tree",), "horse chestnut": ("tree",)}
GROUPS = {"pet": ["cat", "dog"], "tree": ["elm", "horse chestnut"]}
ROWS = [(word, path[0]) for word, path in PATHS.items()]
RECORDS = [{"word": word, "category": category} for word, category in ROWS]
FRAME = pd.DataFrame(RECORDS)
NODES = [{"name": name, "children": [{"name": word, "size": 1} for word in words]} for name, words in GROUPS.items()]
AS_JSON = [
    GROUPS,
    dict(ROWS),
    RECORDS,
    NODES,
    [{"Category": name, "Words": words} for name, words in GROUPS.items()],
    FRAME.to_dict("list"),
    FRAME.to_dict(),
    FRAME.to_dict("index"),
    {word: {"category": name, "count": 3} for word, name in ROWS},
]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="words.txt", encoding="utf-8"):
        (tmp_path / name).write_bytes(content.encode(encoding))
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "source",
    [
        *AS_JSON,
        {name: set(words) for name, words in GROUPS.items()},
        PATHS,
        FRAME,
        FRAME.set_index("word"),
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
            "\ufeffMy words;\r\n;\r\nWord;CATEGORY\r\ncat;pet\r\ndog; Pet\r\nelm;tree\r\nhorse chestnut;tree\r\n",
        ),
        ("total.tsv", "group\tword\tnote\npet\tcat\tcommon\npet\tdog\ntree\telm\ntree\thorse chestnut\nTotal\t4\n"),
        ("twice.csv", "word,category\ncat,pet\ndog,pet\nword,category\nelm,tree\nhorse chestnut,tree"),
        (
            "level.csv",
            "word,category,frequency_level\ncat,pet,high\ndog,pet,low\nelm,tree,high\nhorse chestnut,tree,low",
        ),
        ("lists.csv", 'category,words\npet,"cat, dog"\ntree,"elm,horse chestnut"\n'),
        ("table.md", "| word | category |\n|---|---|\n" + "".join(f"| {word} | {name} |\n" for word, name in ROWS)),
        ("lines.txt", "# the pilot\npet: cat, dog\ntree: elm, horse chestnut\n"),
        ("below.txt", "pet:\n  cat; dog\ntree:\n  elm; horse chestnut\n"),
        ("headings.txt", "pet:\n- cat\n- dog\n\ntree:\n1. elm\n2. horse chestnut\n"),
        ("pasted.txt", "pet:\n•\tcat\n•\tdog\ntree:\n•\telm\n•\thorse chestnut"),
        ("wide.txt", "pet：cat，dog\ntree：elm、horse chestnut"),
        ("records.jsonl", "\n".join(map(json.dumps, RECORDS))),
        *((f"{index}.json", json.dumps(source)) for index, source in enumerate(AS_JSON)),
    ],
)
def test_categories_in_a_file(saved, name, content):
    given = read_words(saved(content, name))
    assert (given.words, given.categories) == (tuple(PATHS), PATHS)


@pytest.mark.parametrize(
    "content",
    [
        "polar bear\n\nnull\nname",
        "Words\npolar bear \n\nname\nnull\0\nname",
        "My list\n\nword,count\npolar bear,1\nname,2\nnull,3",
        "polar bear, null,name\n",
        '"polar bear"\n"null"\n"name"',
        "polar bear,\nnull,\nname,",
        *(
            f"{a}polar bear\n{b}null\n{b}name"
            for a, b in [("1.", "2."), ("(1) ", "(2) "), ("– ", "– "), ("a) ", "b) ")]
        ),
    ],
)
def test_a_plain_list(saved, content):
    given = read_words(saved(content))
    assert (given.words, given.categories) == (("name", "null", "polar bear"), {})


@pytest.mark.parametrize("words", [["cat", "dog", "word", "oak"], ["-ing", "#tag", "1.5", "E. coli", "C++", "12:30"]])
def test_words_that_look_like_something_else(saved, words):
    assert read_words(saved("\n".join(words))).words == tuple(sorted(words))


def test_under_a_header_any_text_is_a_word(saved):
    words = ["Washington, D.C.", "- dash", "Dune: Part Two", "word", "bank (river)"]
    assert read_words(saved("\n".join(["word", *words]))).words == tuple(sorted(words))


def test_it_says_what_was_read(saved):
    given = read_words(saved("word,category,count\ncat,animal,1\nidea,,2\noak,tree,3\nlove,,4"))
    assert given.categories == {"cat": ("animal",), "oak": ("tree",)}
    assert given.notes == (
        "Read 4 words from `word`, in 2 categories from `category`; no category for 2; left out `count`.",
    )


@pytest.mark.parametrize(
    ("content", "columns", "expected"),
    [
        (
            "item,type,category,definition\nq1,word,boats,Kanu\nq2,word,boats,Floss",
            {"word": "definition"},
            {"Floss": ("boats",), "Kanu": ("boats",)},
        ),
        (
            "ID\tGERMAN\tENGLISH\tSEMANTIC_CATEGORY\n1\tKanu\tcanoe\tboats\n2\tFloss\traft\tboats",
            {"word": "english", "category": "semantic category"},
            {"canoe": ("boats",), "raft": ("boats",)},
        ),
        ("exemplar,mean\nowl,1.5\nhen,2", {"word": "exemplar"}, {}),
        ("noun,verb,adjective\ncat,run,red\ndog,eat,big", {"word": "verb"}, {}),
        (
            "word,basic,superordinate\nrobin,bird,animal\ncod,fish,animal",
            {"category": ["superordinate", "basic"]},
            {"cod": ("animal", "fish"), "robin": ("animal", "bird")},
        ),
        (
            "word,category (raters),category (dictionary)\nbat,,mammal\nowl,bird,bird",
            {"category": "category (raters)"},
            {"owl": ("bird",)},
        ),
        (
            {"otter": {"Kind": "beast", "Hue": "grey"}, "fern": {"Kind": "plant", "Hue": "green"}},
            {"category": "kind"},
            {"fern": ("plant",), "otter": ("beast",)},
        ),
    ],
)
def test_other_columns_must_be_named(saved, content, columns, expected):
    source = saved(content, "norms.csv") if isinstance(content, str) else content
    with pytest.raises(ValueError, match="columns=") as refusal:
        read_words(source)
    name = next(name for name in columns.values() if name)
    assert (name if isinstance(name, str) else name[0]).lower() in str(refusal.value).lower()
    given = read_words(source, columns=columns)
    assert (len(given.words), given.categories) == (2, expected)


def test_levels_run_from_coarse_to_fine(saved):
    expected = {"bus": ("made", "road"), "cat": ("living", "pet"), "elm": ("living", "tree")}
    table = saved("word,category,domain\ncat,pet,living\nelm,tree,living\nbus,road,made\n")
    nested = {"living": {"pet": ["cat"], "tree": ["elm"]}, "made": {"road": ["bus"]}}
    assert read_words(table).categories == read_words(nested).categories == read_words(expected).categories == expected
    assert read_words(saved("word,domain,group,category\nbus,made,,road")).categories == {"bus": ("made", "road")}
    assert read_words({"name": "all", "children": NODES}).categories["elm"] == ("all", "tree")


@pytest.mark.parametrize(
    ("rows", "cause"), [("cat,pet,small\ndog,pet,large", "under both 'small' and 'large'"), ("cat,pet,", "a blank")]
)
def test_levels_that_do_not_nest(saved, rows, cause):
    with pytest.raises(ValueError, match=f"`size` and `kind` do not nest.*{cause}"):
        read_words(saved(f"word,kind,size\n{rows}"), columns={"category": ["size", "kind"]})


def test_a_word_in_two_rows_keeps_what_they_share(saved):
    given = read_words(saved("word,domain,category\nplum,plant,fruit\nolive,plant,fruit\nolive,plant,tree"))
    assert given.categories["olive"] == ("plant",) and "'olive'" in given.notes[-1]


def test_a_hierarchys_words_settle_a_taxonomy():
    for taxonomy in (json.loads(json.dumps(PATHS)), {name: tuple(words) for name, words in GROUPS.items()}, GROUPS):
        assert read_words(taxonomy, known=PATHS).categories == PATHS


def test_a_workbook_and_an_encoding(saved, tmp_path):
    book = openpyxl.Workbook()
    for row in (["Pilot"], [], ["word", "category"], *ROWS):
        book.active.append(row)
    book.create_sheet("notes").append(["Checked in May"])
    book.save(path := tmp_path / "words.xlsx")
    assert read_words(str(path)).categories == PATHS
    second = book.create_sheet("second")
    for row in (["word", "category"], ["café", "place"]):
        second.append(row)
    book.save(path)
    with pytest.raises(ValueError, match="'Sheet', 'second'.*sheet"):
        read_words(path)
    western = saved("word;category\ncafé;place", encoding="cp1252")
    with pytest.raises(ValueError, match="name its encoding"):
        read_words(western)
    assert read_words(path, sheet="second").words == read_words(western, encoding="cp1252").words == ("café",)


@pytest.mark.parametrize(("name", "words", "categories"), [("bless.csv", 200, 17), ("essli-2008.csv", 45, 9)])
def test_the_public_files(shared, name, words, categories):
    given = read_words(shared / "data/categories" / name)
    assert (len(given.words), len(given.categories), len(set(given.categories.values()))) == (words, words, categories)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("cat,pet\ndog,pet\nelm,tree\noak,tree", "Line 1.*no header"),
        ("cat\nWashington, D.C.\nRome", "Line 2.*several cells"),
        ("animal:\n  mammal: cat, dog\n  bird: owl, hen", "Line 1.*no words of its own"),
        ("# Animals\n- cat\n- dog\n\n# Trees\n- oak", "Line 5"),
        ("# Animals\ncat\ndog\n## Trees\noak", "Line 4"),
        ("- animal\n  - cat\n  - dog\n- tree\n  - oak", "Line 2.*indented"),
        ("animal\n\tcat\n\tdog\ntree\n\toak", "Line 2.*indented"),
        ("Animals\n- cat\n- dog", "Line 2.*marked"),
        ("| name | kind |\n|---|---|\n| cat | pet |", "Line 1"),
        ("Animals\n=======\ncat\ndog", "Line 2.*markup"),
        ("cat - animal\noak - tree", "Line 1.*markup"),
        ("pets: [cat, dog]\ntrees: [oak, elm]", "Line 1.*markup"),
        ("cat: animal\ndog: animal\noak: tree\npine: tree", "either side"),
        ("cat: animal, pet\ndog: animal, pet", "'animal' is in two categories"),
        ("Animals: cat, dog, and horse.", "sentence"),
        ("Animals: cat, dog and horse", "sentence"),
        ("oak\npets: cat, dog", "Line 1.*no category"),
        ("pets: cat, dog\noak", "Line 2.*no category"),
        ("category,words\npet,cat,dog", "Row 2.*3 cells"),
        ("word,Word\ncat,dog", "same part"),
        ("word,category", "no rows"),
        ("cat\n" * 1_000_000, "more than 100,000"),
    ],
    ids=lambda value: value[:30],
)
def test_a_file_that_could_mean_two_things_is_refused(saved, content, cause):
    with pytest.raises(ValueError, match=rf"words\.txt.*{cause}"):
        read_words(saved(content))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ({"pet": "cat", "tree": "oak"}, {}, "not clear"),
        ({"pet": ("cat", "dog"), "tree": ("oak", "elm")}, {}, "not clear"),
        ({"pets": ["cat", "dog"], "mammals": ["cat", "cow"], "trees": ["oak"]}, {}, "'cat' is in two categories"),
        ({"description": "Some boats.", "boats": ["canoe", "ferry"]}, {}, "'description' holds"),
        ({"words": ["cat"], "numbers": ["one", "two"]}, {}, "equally long"),
        ({"words": dict(ROWS)}, {}, "columns="),
        (FRAME.to_dict("split"), {}, "not a word"),
        (ROWS, {}, "not a word"),
        (["cat", "dog"] * 100_000 + ["oak"], {}, "more than 100,000"),
        ({"numbers": map(str, count())}, {}, "more than 100,000"),
        ("cat, dog", {}, "no file"),
        (["cat", 7], {}, "7 is not"),
        (7, {}, "a list"),
        (FRAME, {"columns": {"category": "kind"}}, "no column `kind`.*`word` and `category`"),
        (FRAME, {"columns": {"text": "word"}}, "keys of columns"),
        (["cat", "dog"], {"columns": {"word": "name"}}, "plain list"),
        (GROUPS, {"sheet": "one"}, "workbook"),
    ],
)
def test_bad_words(source, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read_words(source, **options)


def test_the_call_and_the_command_take_the_options(saved, tiny_folder, capsys):
    path = saved("Name;Kind;Realm\ncafé;place;made\ncat;pet;living\ndog;pet;living", "norms.csv", "cp1252")
    columns = {"word": "name", "category": ["realm", "kind"]}
    given = mc.concept_hierarchy(mc.load(tiny_folder("llama")), "a {}.", path, columns=columns, encoding="cp1252")
    assert "Read 3 words from `Name`, in 2 categories from `Realm` and `Kind`." in given.notes
    options = "--word-column name --category-column realm --category-column kind --encoding cp1252 --json"
    with pytest.raises(SystemExit, match="0"):
        main(["hierarchy", str(path), "--template", "a {}.", "--model", str(tiny_folder("llama")), *options.split()])
    assert json.loads(capsys.readouterr().out)["categories"]["café"] == ["made", "place"]


def test_articles_follow_the_sound():
    phrases = "an owl,a ewe,an hour,a horse,a unicorn,an umbrella,a one-off,an onion,an MRI,a UFO,a ukulele,an 8"
    assert [f"{article(word)} {word}" for _, word in map(str.split, phrases.split(","))] == phrases.split(",")
    for context in chain(*CONTEXTS.values()):
        assert " a owl" not in fill_in(context, "owl").text and " an cat" not in fill_in(context, "cat").text
