"""Local suggestions."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import pipeline

import mindcraft_tl as mc
from mindcraft_tl.discover.suggest import suggest_locally
from mindcraft_tl.discover.words import find_slots
from mindcraft_tl.model import encoders

TEXT = "The rich farmer sold three horses to an uncle in Paris on Monday, and then he"


def slot(text, word):
    return next(slot for slot in find_slots(text, 50) if slot.word == word)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (TEXT, "rich|farmer|sold|three|horses|uncle|Paris|Monday"),
        ("Last Friday Dr. Rose flew to New York.", "Friday|Rose|flew|New York"),
        ("It isn't a well-known km/h, at www.site.org or 10:30", ""),
        ("The king's ring cost 1,200.50", "king|ring|cost|1,200.50"),
        ("<table> and </script>", ""),
        ("今日は寒い", ""),
    ],
)
def test_slots_are_content_words_names_and_numbers(text, words):
    assert "|".join(slot.word for slot in find_slots(text, 50)) == words


@pytest.mark.parametrize(
    ("word", "admitted", "refused"),
    [
        ("horses", "cows mice", "cow horse Cows ing farmer them"),
        ("sold", "bought stole", "sells sell buying"),
        ("uncle", "aunt heir", "nephew unicorn uncles"),
        ("Paris", "Rome", "rome Parisian PARIS The"),
        ("three", "nine", "one 3 many"),
        ("1990", "1875", "19 1990"),
        ("2.0", "3", "2 1 007"),
    ],
)
def test_a_replacement_agrees_with_its_word(word, admitted, refused):
    place = slot(f"{TEXT} had 2.0 in 1990", word)
    assert [each for each in f"{admitted} {refused}".split() if place.admits(each)] == admitted.split()


@given(st.lists(st.sampled_from(["cat", "Cat", "New", "York", "3.5", "an", "<mask>", "x" * 99, *"é猫😀-'.  \n"])))
def test_a_slot_is_exactly_what_its_swap_replaces(parts):
    text = "".join(parts)
    for each in find_slots(text, 18):
        assert each.word.join(each.pieces) in text
        assert "§".join(each.pieces) in each.swap("§").apply(text)
        assert len(each.swap("§").spans(text)) == len(each.pieces) - 1


def test_a_word_that_recurs_far_away_is_swapped_once():
    assert slot("The cat saw a cat.", "cat").occurrence is None
    assert slot(f"The cat saw{' it' * 100} and a cat.", "cat").occurrence == 0


def test_the_encoders_agree_with_transformers_pipelines():
    _, filler = encoders._load(*encoders.FILLER, "MaskedLM")
    fill = pipeline("fill-mask", filler, tokenizer=encoders.FILLER[0], device="cpu")
    passages = [["A longer sentence, in which the cook served cold ", " to us."], ["It cost $", "."]]
    for pieces, log_probs in zip(passages, encoders.fill_blanks(passages), strict=True):
        for guess in fill("<mask>".join(pieces)):
            assert log_probs[guess["token"]].exp() == pytest.approx(guess["score"], rel=1e-3)
            assert encoders.vocabulary().entries[guess["token"]] == guess["token_str"]

    _, judge = encoders._load(*encoders.JUDGE, "SequenceClassification")
    classify = pipeline("text-classification", judge, tokenizer=encoders.JUDGE[0], top_k=None, device="cpu")
    sentences = [("A tall man is eating soup.", "A tall man is eating food."), ("He won.", "He lost.")]
    for (a, b), ours in zip(sentences, encoders.judge(sentences), strict=True):
        theirs = {each["label"]: each["score"] for each in classify({"text": a, "text_pair": b})}
        assert ours.tolist() == pytest.approx([theirs["contradiction"], theirs["entailment"]], abs=1e-4)


@pytest.fixture(scope="module")
def suggested():
    return suggest_locally(TEXT, 6)


def test_suggestions_change_the_meaning(suggested):
    replacements = {swap.word: swap.replacement for swap in suggested}
    assert len(replacements) == 6
    assert replacements["Monday"].endswith("day") and replacements["three"] in ("two", "four", "five", "six")
    assert replacements.get("rich") != "wealthy" and replacements.get("sold", "bought") in ("bought", "stole", "lent")


@pytest.mark.model
def test_pairs_left_out_are_suggested_and_do_not_depend_on_the_model_or_the_seed(model, suggested):
    torch.manual_seed(1)
    before = torch.get_rng_state()
    assert list(mc.concept_tree(model, TEXT).swaps) == suggested
    assert torch.equal(torch.get_rng_state(), before)


def test_special_tokens_in_the_text_are_text(gpt2):
    text = "She typed <mask> and </s> and <pad> at home on Monday morning"
    assert len(encoders.fill_blanks([text.split("Monday")])) == 1
    assert encoders.vocabulary().encode("<mask>") != [50264]
    assert "Monday" in [swap.word for swap in mc.suggest_pairs(gpt2, text)]


def test_a_long_text_costs_a_bounded_number_of_short_passages():
    text = " ".join(f"The {number} red 😀😀😀 boxes" for number in range(2, 3000))
    slots = find_slots(text, 18)
    assert len(slots) == 18 and max(len("".join(slot.pieces).encode()) for slot in slots) <= 200


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"text": " "}, ValueError, "text is empty"),
        ({"text": "and so it is"}, ValueError, "nothing to swap in 'and so it is'"),
        ({"text": "cat " * 2000}, ValueError, "context window"),
        ({"n": 0}, ValueError, "n=0 is out of range"),
        ({"n": 51}, ValueError, "from 1 to 50"),
        ({"n": 2.5}, TypeError, "whole number"),
        ({"llm": 3}, TypeError, "llm is a URL"),
        ({"llm": "gpt-4o"}, ValueError, "not a URL"),
        ({"llm_model": "gpt-4o"}, ValueError, "Give the endpoint's URL"),
    ],
)
def test_bad_input_is_refused_before_an_encoder_loads(gpt2, monkeypatch, arguments, error, message):
    monkeypatch.setattr(encoders, "_load", lambda *_: pytest.fail("an encoder was loaded"))
    with pytest.raises(error, match=message):
        mc.suggest_pairs(gpt2, **{"text": TEXT} | arguments)


def test_an_empty_list_of_pairs_is_not_a_request_for_suggestions(gpt2):
    with pytest.raises(ValueError, match="No pairs"):
        mc.concept_tree(gpt2, TEXT, [])


def test_a_missing_encoder_is_reported(gpt2, monkeypatch, tmp_path):
    monkeypatch.setattr(encoders, "FILLER", (str(tmp_path / "gone"), "main"))
    with pytest.raises(ValueError, match="could not be downloaded.*give the pairs yourself"):
        mc.suggest_pairs(gpt2, TEXT)
