"""What a flow's arguments mean, which needs no model."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mindcraft_tl as mc
from mindcraft_tl.flow.inputs import read_question

CAT = "The cat sat on the mat in New York"
AB, CD = (" a", " b"), (" c", " d")


def pairs(text, counterfactual, answers=None):
    question = read_question(text, counterfactual, answers)
    return [question.pair(index, chat=False) for index in range(len(question))]


@pytest.mark.parametrize(
    ("text", "counterfactual", "expected"),
    [
        ("New York is in", "New York/Cape Town", ["Cape Town is in"]),
        ("I saw the big dog", "big dog/small dog", ["I saw the small dog"]),
        ("cat sees dog", "cat/dog", ["dog sees dog"]),
        ("At 5 km/h in Rome", "Rome/New York", ["At 5 km/h in New York"]),
        ("At 5 km/h in Rome", r"km\/h/mph", ["At 5 mph in Rome"]),
        ("At 5 km/h in Rome", "At 6 km/h in Oslo", ["At 6 km/h in Oslo"]),
        ("The ratio is 3/4", "The ratio is 3/5", ["The ratio is 3/5"]),
        ("3/4=", "3/5=", ["3/5="]),
        ("cats and dogs", mc.Text("cats and/or dogs"), ["cats and/or dogs"]),
        ("Good morning", "Guten Morgen", ["Guten Morgen"]),
        (["A cat is", "My cat was"], ("cat", "dog"), ["A dog is", "My dog was"]),
        (["A cat is", "My hen was"], [("cat", "dog"), ["hen", "owl"]], ["A dog is", "My owl was"]),
        ("A cat is up", ["cat/dog", "up/out"], ["A dog is up", "A cat is out"]),
        (("A cat is", "My cat was"), ("A dog is", "My hen was"), ["A dog is", "My hen was"]),
    ],
)
def test_counterfactuals(text, counterfactual, expected):
    found = [pair.counterfactual for pair in pairs(text, counterfactual)]
    assert found == expected and {type(each) for each in found} == {str}


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("step", [1, -1])
def test_a_list_is_a_list_whatever_its_length_and_order(count, step):
    others = ["Mary gave it to", "Today Mary gave it to", "Then Mary gave it to"][:count][::step]
    assert [pair.counterfactual for pair in pairs("Yesterday Mary gave it to", others)] == others


@given(st.text("ab/\\[]1, ", min_size=1, max_size=5).filter(str.strip), st.none() | st.integers(0, 1))
def test_a_printed_swap_is_that_swap(replacement, occurrence):
    swap, text = mc.Swap("cat", replacement, occurrence), "One cat met a cat."
    assert pairs(text, str(swap))[0].counterfactual == swap.apply(text)


@pytest.mark.parametrize(
    ("count", "answers", "expected"),
    [
        (2, AB, [AB, AB]),
        (2, list(AB), [AB, AB]),
        (2, [AB, CD], [AB, CD]),
        (2, [list(AB), list(CD)], [AB, CD]),
        (2, (list(AB), list(CD)), [(AB, CD)] * 2),
        (2, (" a", list(CD)), [(" a", CD)] * 2),
        (2, [" a", list(CD)], [(" a", CD)] * 2),
        (2, [(" a", list(CD)), (" b", mc.Foil(" c"))], [(" a", CD), (" b", mc.Foil(" c"))]),
        (1, (AB, CD), [(AB, CD)]),
        (1, (AB, mc.Foil(CD)), [(AB, mc.Foil(CD))]),
        (1, [AB, CD], [AB, CD]),
    ],
)
def test_answers(count, answers, expected):
    texts = "A cat is" if count == 1 else ["A cat is", "My cat was"]
    assert [pair.answers for pair in pairs(texts, "cat/dog", answers)] == expected


@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_tuples_that_zip_makes_are_lists(count):
    rows = [("A cat is", "A dog is", AB), ("A hen is", "An owl is", CD), ("An ox is", "A yak is", AB)][:count]
    assert [(*pair.prompts, pair.answers) for pair in pairs(*zip(*rows, strict=True))] == rows


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((CAT, "New Yrok/Rome"), ValueError, "Did you mean 'New York'"),
        (("At 5 km/h in New York", "New Yrok/Rome"), ValueError, "Did you mean 'New York'"),
        ((CAT, "Cat/dog"), ValueError, "Did you mean 'cat'"),
        ((CAT, "cat/dog, mat/rug"), ValueError, r"2 swaps.*\['cat/dog', 'mat/rug'\]"),
        ((CAT, "cat/dog mat/rug"), ValueError, "2 swaps"),
        ((CAT, "cat/dog/hen"), ValueError, "malformed.*mc.Text"),
        ((CAT, "cat/"), ValueError, "empty side"),
        ((CAT, "cat/dog " * 10**6), ValueError, "the limit is 1,000,000"),
        ((CAT, "cat/dog " * 10**5), ValueError, "100,000 pairs"),
        ((CAT, "cat->dog"), ValueError, "would be a whole prompt"),
        ((CAT, ["cat", "dog"]), ValueError, "would be a whole prompt"),
        ((CAT, ["New York", "Cape Town"]), ValueError, "would be a whole prompt"),
        ((("A cat is", "My cat was"), ("cat", "dog")), ValueError, "would be a whole prompt"),
        ((CAT, ("hen", "dog")), ValueError, "'hen' is not in the text"),
        ((CAT, ("A a", "B b", "C c")), ValueError, "this has 3. Give a list"),
        (("cats and dogs", "cats and/or dogs"), ValueError, "a swap or a whole text"),
        (("Is it a cat or a dog", "Is it a cat/dog"), ValueError, "a swap or a whole text"),
        (("3/4=", "4/3="), ValueError, "a swap or a whole text"),
        ((CAT, "cat/dog", [list(AB), list(CD)]), ValueError, "could be two sets"),
        (([CAT, CAT], "cat/dog", (AB, CD)), ValueError, "could be two sets"),
        (("A cat", "A cat"), ValueError, "is the text itself"),
        (("A cat", ""), ValueError, "empty"),
        (("A cat", None), TypeError, "a whole text or a Swap, not None"),
        (("A cat", "A dog", (" a", " a")), ValueError, "Both answers"),
        (("A cat", "A dog", " a"), TypeError, "answers is a pair"),
        (("A cat", "A dog", True), TypeError, "answers is a pair"),
        (([CAT] * 3, ["cat/dog"] * 2), ValueError, "text has 3 and counterfactual has 2"),
        (([CAT] * 3, "cat/dog", [AB]), ValueError, "answers has 1"),
        (([], []), ValueError, "empty list"),
        (({CAT}, "cat/dog"), TypeError, "no order"),
        (([{"role": "user", "content": "A cat"}], "A dog"), ValueError, "both as messages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes(arguments, error, message):
    with pytest.raises(error, match=message):
        pairs(*arguments)
