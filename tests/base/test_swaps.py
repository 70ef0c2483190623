import pytest
from hypothesis import given
from hypothesis import strategies as st

import mindcraft_tl as mc
from mindcraft_tl import Swap
from mindcraft_tl.base.swaps import ByPair, counterfactuals, name_pairs, parse_pairs, rejoin
from mindcraft_tl.base.text import invisible_note
from mindcraft_tl.model.fast.packing import pack


@pytest.mark.parametrize(
    ("text", "word", "expected"),
    [
        ("cat, bobcat, cats, Cat, cat", "cat", "X, bobcat, cats, Cat, X"),
        ("the cat's cat-flap", "cat", "the X's X-flap"),
        ("I can, I can't, I can’t", "can", "I X, I can't, I can’t"),
        ("5 or 2.5 or 5,000 or 5.", "5", "X or 2.5 or 5,000 or X."),
        ("pay $5 not $50", "$5", "pay X not $50"),
        ("C++ (and C)", "C++", "X (and C)"),
        ("cafe café cafe\u0301", "cafe", "X café cafe\u0301"),
        ("cafe café cafe\u0301", "café", "cafe X X"),
        ("我的猫在睡觉", "猫", "我的X在睡觉"),
        ("我用Python写", "Python", "我用X写"),
        ("👍 👍🏽 ok👍", "👍", "X 👍🏽 okX"),
        ("👩 👩\u200d🔬", "👩", "X 👩\u200d🔬"),
        ("ha ha ha", "ha ha", "X ha"),
        ("किताब कि", "कि", "किताब X"),
        ("cat\u00adalogue bob\u00adcat bob\u2060cat cat", "cat", "cat\u00adalogue bob\u00adcat bob\u2060cat X"),
        ("a\u00a0cat\u200bsat, cat\u00ad", "cat", "a\u00a0X\u200bsat, X\u00ad"),
    ],
)
def test_whole_words(text, word, expected):
    assert Swap(word, "X").apply(text) == expected


@given(st.lists(st.sampled_from(["a", "ab", "b", "é", "aé", "7"]), min_size=1), st.text(min_size=1), st.data())
def test_a_swap_equals_editing_the_list_of_words(words, replacement, data):
    word, replacement = data.draw(st.sampled_from(words)), f"\\1{replacement}"
    places = [index for index, each in enumerate(words) if each == word]
    occurrence = data.draw(st.none() | st.integers(0, len(places) - 1))
    changed = places if occurrence is None else [places[occurrence]]
    expected = [replacement if index in changed else each for index, each in enumerate(words)]
    assert Swap(word, replacement, occurrence).apply(" ".join(words)) == " ".join(expected)


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ("a/b  c/d", [("a", "b"), ("c", "d")]),
        ("New York / Rome", [("New York", "Rome")]),
        ([r"km\/h/mph", ["a", "b"]], [("km/h", "mph"), ("a", "b")]),
        ({"a": "b"}, [("a", "b")]),
        *[
            (f"at/near{mark}on/by", [("at", "near"), ("on", "by")])
            for mark in (", ", ",", " , ", "; ", "\n", ",\n", "，")
        ],
        ("a/b, c/d, ", [("a", "b"), ("c", "d")]),
        ("a/b, c/d e/f", [("a", "b"), ("c", "d"), ("e", "f")]),
        ("New York/Cape Town, at/next to", [("New York", "Cape Town"), ("at", "next to")]),
        ("1,000/2,000 5/6", [("1,000", "2,000"), ("5", "6")]),
        ("1,000/2,000, 5/6", [("1,000", "2,000"), ("5", "6")]),
        ("yes,/no, a/b", [("yes,", "no,"), ("a", "b")]),
        ("./, a/b", [(".", ","), ("a", "b")]),
        ("eat/eat, a/b", [("eat", "eat,"), ("a", "b")]),
        (rejoin(["at/near,", "on/by", "x/y"]), [("at", "near"), ("on", "by"), ("x", "y")]),
        (rejoin(["./,", "on/by"]), [(".", ","), ("on", "by")]),
        (rejoin(["./,", "New York/Rome"]), [(".", ","), ("New York", "Rome")]),
        ("John/Mary[1]", [("John", "Mary", 1)]),
        ("John/Mary[0], John/Mary[1]", [("John", "Mary", 0), ("John", "Mary", 1)]),
        (["x[0]/x[1]", "x[0]/x[1][2]", r"i/a\[1]"], [("x[0]", "x[1]"), ("x[0]", "x[1]", 2), ("i", "a[1]")]),
        ([("John", "Mary[1]")], [("John", "Mary[1]")]),
        (Swap("a", "b"), [("a", "b")]),
    ],
)
def test_notations(pairs, expected):
    assert parse_pairs(pairs) == tuple(Swap(*pair) for pair in expected)


@pytest.mark.parametrize("pairs", ["km/h/mph", "a/", "/b", "", "a/b New York/Rome", ("a", "b"), [("a", "b", "c")]])
def test_malformed_pairs(pairs):
    with pytest.raises(ValueError, match="malformed|empty side"):
        parse_pairs(pairs)


def test_too_many_pairs():
    with pytest.raises(ValueError, match="at most 20,000"):
        parse_pairs(("a", str(n)) for n in range(10**9))


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ("a/b " * 10**6, "4,000,000 characters"),
        ("a/b " * 10**5, "100,000 pairs"),
        ("a" * 500_000 + "/b", "500,000 characters"),
        ("a/b" + " " * 500_000 + "c d/e", "malformed"),
    ],
    ids=range(4),
)
def test_a_huge_string_is_refused_in_a_short_message(pairs, message):
    with pytest.raises(ValueError, match=message) as refusal:
        parse_pairs(pairs)
    assert len(str(refusal.value)) < 300


def test_a_pair_is_looked_up_by_its_words_unless_two_have_them():
    layers = ByPair({"a/b[0]": 1, "a/b[1]": 2, "c/d[1]": 3, r"km\/h/mph": 4})
    assert [layers[key] for key in (Swap("a", "b", 1), "c/d", "km/h/mph", ("km/h", "mph"))] == [2, 3, 4, 4]
    for key in ("a/b", "c/d[0]", Swap("c", "d"), 3):
        with pytest.raises(KeyError):
            layers[key]


sides = st.text("ab/\\[]1, \n'", min_size=1, max_size=5).filter(str.strip)
any_swap = st.tuples(sides, sides, st.none() | st.integers(0, 1)).filter(lambda s: s[0] != s[1]).map(lambda s: Swap(*s))


@given(st.lists(any_swap, min_size=1, max_size=4, unique=True))
def test_names_give_their_swaps_again(swaps):
    names = name_pairs(swaps)
    assert parse_pairs(f"{swap}" for swap in swaps) == parse_pairs(names) == tuple(swaps) and len(set(names)) == len(
        names
    )


def test_the_pairs_of_a_tree_give_that_tree_again(gpt2, tmp_path):
    text = "John met Tom at 5 km/h, and John told Tom"
    tree = mc.concept_tree(gpt2, text, ["John/Mary[1]", Swap("Tom", "Ann", 0), ("km/h", "mph")])
    assert tree.pairs == ["John/Mary[1]", "Tom/Ann[0]", r"km\/h/mph"]
    assert tree.swaps[0].apply(text) == "John met Tom at 5 km/h, and Mary told Tom"
    tree.save(tmp_path / "a.mctree")
    again = mc.concept_tree(gpt2, text, mc.ConceptTree.load(tmp_path / "a.mctree").pairs)
    assert again.pairs == tree.pairs and again.tokens == tree.tokens


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("5\u00a0kg", "no-break space (U+00A0)"),
        ("5\u202fkg", "narrow no-break space (U+202F)"),
        ("cata\u00adlogue", "soft hyphen (U+00AD)"),
        ("\ufeffa", "zero width no-break space (U+FEFF)"),
        ("a\u200db", "zero width joiner (U+200D)"),
        ("a\r\nb", "carriage return (U+000D)"),
        ("a\tb\nc é 猫", None),
        ("❤\ufe0f 👩🏽\u200d🔬 می\u200cروم", None),
    ],
)
def test_invisible_characters_are_named(text, named):
    note = invisible_note(["plain", text, text])
    assert note is None if named is None else note.count(named) == 1


def test_a_word_that_an_invisible_character_hides():
    with pytest.raises(ValueError, match="not in the text.*no-break space"):
        Swap("New York", "Rome").apply("to New\u00a0York")


def test_occurrences():
    swaps = [Swap("a", "b", 0), Swap("a", "b", 1), Swap("a", "b"), Swap("c", "d", 0)]
    assert name_pairs(swaps) == ["a/b[0]", "a/b[1]", "a/b", "c/d[0]"]
    assert counterfactuals("a c a", swaps) == ["b c a", "a c b", "b c b", "a d a"]
    with pytest.raises(ValueError, match="same text"):
        counterfactuals("a c", swaps[::2])
    with pytest.raises(ValueError, match="occurs 2 times"):
        Swap("a", "b", 2).apply("a c a")


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple), min_size=1), st.integers(0, 20))
def test_every_node_of_a_trie_sees_exactly_its_prefix(prompts, budget):
    tries = list(pack(prompts, budget, max_length=15))
    assert sorted(index for trie in tries for index in trie.prompts) == list(range(len(prompts)))
    for trie in tries:
        assert len(trie.tokens) <= min(15, len(prompts[trie.prompts[0]]) + budget)
        visible = trie.visible()
        for index, path in zip(trie.prompts, trie.paths, strict=True):
            assert [(trie.positions[node], trie.tokens[node]) for node in path] == list(enumerate(prompts[index]))
            assert all(visible[node].nonzero().flatten().tolist() == path[: n + 1] for n, node in enumerate(path))
            assert visible[:, path[-1]].sum() == 1


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple), min_size=1))
def test_a_shared_prefix_is_computed_once(prompts):
    (trie,) = pack(prompts, 10**6, 10**6)
    assert len(trie.tokens) == len({p[:n] for p in prompts for n in range(1, len(p))}) + len(prompts)
