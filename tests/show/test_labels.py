import re
import unicodedata
from itertools import permutations, product

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mindcraft_tl.show.labels import name_key, numbered, short_names

PIECES = ["a", "b", " ", "  ", "\u00a0", "\u200b", ", ", "…", " #1", "␣", "é", "e\u0301", "the same long words "]
NAMES = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
LONG = (
    "Occupational stereotype probes, second round, {} domain, {} voice, reviewed by two raters, "
    "held-out evaluation split"
)


def as_seen(label):
    return " ".join(unicodedata.normalize("NFC", label.replace("\u200b", "")).split())


@given(st.lists(NAMES, max_size=12), st.integers(8, 40))
@example(["", " ", "␣"], 8)
def test_short_names_look_different_exactly_where_names_are(names, limit):
    short = short_names(names, limit)
    assert set(short) == set(names) and all(len(label) <= limit for label in short.values())
    assert len(set(map(as_seen, short.values()))) == len(set(names))


@pytest.mark.parametrize(("limit", "form"), [(80, "…{} domain, {} voice…"), (20, "…{}…{}…")])
def test_what_all_the_names_share_is_dropped(limit, form):
    kinds = [(domain, voice) for domain in ("medical", "legal") for voice in ("active", "passive")]
    assert short_names([LONG.format(*kind) for kind in kinds], limit) == {
        LONG.format(*kind): form.format(*kind) for kind in kinds
    }


def test_names_with_nothing_in_common_keep_what_differs():
    names = [f"the same long opening, then {word}, and then the same long ending" for word in ("cats", "dogs")]
    first, second, third = short_names([*names, "short"], 30).values()
    assert "cats" in first and "dogs" in second and third == "short"


def test_spacing_is_shown_only_where_it_tells_names_apart():
    assert list(short_names(["a b", "a  b", " a b", " c"]).values()) == ["a b", "a␣␣b", "␣a b", " c"]


SUBJECTS = ["simple noun phrase", "coordinated noun phrase", "quantified noun phrase", "relative clause", "collective"]
ATTRACTORS = ["a singular attractor", "a plural attractor", "two singular attractors", "two plural attractors", "none"]
DESIGN = [f"Agreement of a {a} subject with {b} before the verb" for a, b in product(SUBJECTS, ATTRACTORS)]
ORDERS = [
    f"The first noun is {a}, the second is {b}, and the third is {c}"
    for a, b, c in permutations(["dual", "plural", "singular"])
]


@pytest.mark.parametrize("names", [DESIGN, ORDERS], ids=["5 by 5", "orders"])
@pytest.mark.parametrize("limit", [14, 20, 26, 32, 35, 44, 60])
def test_a_short_name_has_whole_words_that_fit_no_other_name_or_else_a_key(names, limit):
    def could_be(label, name):
        return re.fullmatch(r"\b.*\b".join(re.escape(piece.strip(" ,")) for piece in label.split("…")), name)

    short, key = short_names(names, limit), name_key(names, limit)
    numbers = numbered(short)
    assert short == short_names(names[::-1], limit) and len(key) == len(numbers)
    assert not (key and names is DESIGN and limit >= 32)
    for name, label in short.items():
        assert set(re.findall("[a-z]+", label)) <= set(re.findall("[a-z]+", name)), label
        if name in numbers:
            assert label.endswith(f" #{sorted(names).index(name) + 1}") and f"#{numbers[name]} is “{name}”." in key
        else:
            assert [other for other in names if could_be(label, other)] == [name], label
