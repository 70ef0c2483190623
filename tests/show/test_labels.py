import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindcraft_tl.show.labels import short_names

PIECES = ["a", "b", " ", "  ", "\u00a0", "\u200b", ", ", "…", " #1", "␣", "é", "e\u0301", "the same long words "]
NAMES = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
LONG = (
    "Occupational stereotype probes, second round, {} domain, {} voice, reviewed by two raters, "
    "held-out evaluation split"
)


def as_seen(label):
    return " ".join(unicodedata.normalize("NFC", label.replace("\u200b", "")).split())


@given(st.lists(NAMES, max_size=12), st.integers(8, 40))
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
