"""Lists of messages, against the tokenizer's own template and one plain pass."""

import datetime
import json
import warnings
from dataclasses import replace

import pandas as pd
import pytest
import torch

import mindcraft_tl as mc
from mindcraft_tl.cli.main import main
from mindcraft_tl.model.setup import Setup
from mindcraft_tl.trees.branches import replay_tree

CHATML = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content | trim }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
DATED = "<s>{{ strftime_now('%d %b %Y') }}" + CHATML


def messages(system="Help the user.", user="Is the user cold?", prefill=None):
    turns = [("system", system), ("user", "Hi"), ("assistant", "Yes?"), ("user", user), ("assistant", prefill)]
    return [{"role": role, "content": content} for role, content in turns if content is not None]


@pytest.fixture
def chat(tiny_folder):
    model = mc.load(tiny_folder("llama"), device="cpu")
    model.tokenizer.chat_template = CHATML
    return model


def templated(model, turns, **options):
    prefilled = turns[-1]["role"] == "assistant"
    ending = {"continue_final_message": prefilled, "add_generation_prompt": not prefilled}
    return model.tokenizer.apply_chat_template(turns, tokenize=False, **ending, **options)


def ids(model, text):
    return tuple(model.tokenizer(text, add_special_tokens=False)["input_ids"])


@pytest.mark.model
@pytest.mark.parametrize("prefill", [None, "The user is"])
def test_swaps_match_in_the_contents_and_a_prefill_is_continued(model, prefill):
    model.tokenizer.chat_template = CHATML
    method = mc.Method("stream", "hook_resid_post")
    tree = mc.concept_tree(model, messages(prefill=prefill), ["user/cat", mc.Swap("user", "dog", 1)], method)
    cat = messages("Help the cat.", "Is the cat cold?", prefill and "The cat is")
    dog = messages(user="Is the dog cold?", prefill=prefill)
    expected = [ids(model, templated(model, each)) for each in (messages(prefill=prefill), cat, dog)]
    assert list(tree.tokens) == expected and tree.run.chat
    _, cache = model.run_with_cache(torch.tensor([expected[2]]))
    assert torch.allclose(tree.activations[1, 1, 2], cache["blocks.2.hook_resid_post"][0, -1], atol=1e-4)


@pytest.mark.parametrize("word", ["system", "assistant", "s"])
def test_the_template_and_the_roles_are_never_matched(chat, word):
    with pytest.raises(ValueError, match="is not in the text"):
        mc.concept_tree(chat, messages(), f"{word}/other")


def test_the_swapped_word_is_found_behind_a_trimmed_turn(chat):
    turns = messages("   Help the user.  ", " Is the user cold? ")
    tree = mc.concept_tree(chat, turns, "cold/warm", mc.Method("word", "hook_resid_pre", "word"))
    for tokens, place, word in zip(tree.tokens, tree.places[0], ("cold", "warm"), strict=True):
        assert chat.tokenizer.decode(tokens[: place + 1]).endswith(f"Is the user {word}")
    shown = str(tree.text)
    held = "".join(shown[slice(*span)] for span in Setup(chat).spans(tree.text) if span)
    assert held == "Help the user.HiYes?Is the user cold?"


def test_a_tree_saves_shows_turns_and_is_checked_with_prefixes_inside_a_turn(chat, tmp_path):
    mc.concept_tree(chat, messages(), "cold/warm", "raw", tau=0.999).save(tmp_path / "a.mctree")
    tree = mc.ConceptTree.load(tmp_path / "a.mctree")
    assert tree.text.messages == tree.to_dict()["text"] == messages()
    assert "<s>system" not in str(tree) and str(tree).split()[:4] == ["system:", "Help", "the", "user."]
    behind = mc.concept_tree(chat, messages(user="Note: Is the user cold?"), "cold/warm", "raw", tau=0.999)
    assert Setup(chat).tokens([tree.prompt_pairs[0].behind("Note: ").counterfactual]) == [behind.tokens[1]]
    *_, layers = mc.stability(chat, tree, prefixes=["Note: "]).variants.layers.values()
    assert list(layers) == list(behind.branch_layers.values())


def test_other_calls_take_messages(chat):
    slot, cold, warm = (messages(user=f"Is the user {word}?") for word in ("{}", "cold", "warm"))
    tree = mc.concept_tree(chat, cold, "cold/warm", tau=0.999)
    hierarchy = mc.concept_hierarchy(chat, slot, ["cold", "warm"], "paper", tau=0.999)
    assert hierarchy.branch_layers["cold", "warm"] == tree.branch_layers["cold/warm"]
    paths = mc.concept_paths(chat, [cold, warm])
    assert torch.allclose(paths, tree.measurement.paths, atol=1e-4)
    assert mc.concept_paths(chat, cold).shape == paths[:1].shape
    plain = mc.concept_direction(chat, templated(chat, cold), "cold/warm").to_frame()
    pd.testing.assert_frame_equal(mc.concept_direction(chat, slot, "cold/warm").to_frame(), plain, atol=1e-4)


def test_templated_text_is_not_wrapped_again(chat):
    text = templated(chat, messages())
    with pytest.warns(UserWarning, match="does not wrap it again"):
        assert mc.concept_tree(chat, text, "cold/warm", chat=True).tokens[0] == ids(chat, text)
    with pytest.raises(ValueError, match="through the chat template already"):
        mc.concept_tree(chat, messages(user=text), "cold/warm")
    with warnings.catch_warnings(action="error"):
        mention = mc.concept_tree(chat, "Is </s> cold?", "cold/warm", chat=True)
    assert mention.tokens[0] == ids(chat, templated(chat, [{"role": "user", "content": "Is </s> cold?"}]))


def test_a_template_is_told_one_date_and_an_older_tree_is_checked_on_its_own(chat, monkeypatch):
    chat.tokenizer.chat_template, then = DATED, datetime.date.today() - datetime.timedelta(days=20)
    tree = mc.concept_tree(chat, "Is it cold?", "cold/warm", chat=True)
    assert chat.tokenizer.decode(tree.tokens[0]).startswith("<s>26 Jul 2024")
    with monkeypatch.context() as patch:
        patch.setattr("mindcraft_tl.model.text.TEMPLATE_DAY", then)
        older = mc.concept_tree(chat, "Is it cold?", "cold/warm", chat=True)
    assert Setup.like(chat, older.run).day == then
    older = replace(older, run=replace(older.run, template_day=None))
    assert chat.tokenizer.decode(older.tokens[0]).startswith(f"<s>{then:%d %b %Y}")
    assert replay_tree(chat, older, ()).tokens([older.text]) == [older.tokens[0]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["cold"], "list of messages"),
        ([], "must be a string"),
        ([{"role": "user"}], "Item 0"),
        ([{"role": "user", "content": None}], "content of message 0"),
        ([{"role": "user", "content": [{"type": "image"}]}], "content of message 0"),
        ([{"role": 1, "content": "cold"}], "has the role 1"),
        ([{"role": "user", "content": "cold", "tool_calls": [1]}], "'tool_calls'"),
        ([{"role": "user", "content": " "}], "is empty"),
    ],
)
def test_bad_messages(chat, given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mc.concept_tree(chat, given, "cold/warm")


def test_a_template_that_refuses_or_is_missing(chat):
    chat.tokenizer.chat_template = "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}x"
    with pytest.raises(ValueError, match="refuses these turns: No system"):
        mc.concept_tree(chat, messages(), "cold/warm")
    chat.tokenizer.chat_template = None
    with pytest.raises(ValueError, match="has no chat template"):
        mc.concept_tree(chat, messages(), "cold/warm")


def test_studies_read_messages_however_they_are_saved(chat, tmp_path):
    cold, warm = messages(), messages(user="Is the user warm?")
    expected = mc.concept_tree(chat, cold, "cold/warm", "raw").scores[0]
    swap = pd.DataFrame({"Messages": [cold], "word": "cold", "replacement": "warm"})
    swap.to_csv(tmp_path / "python.csv", index=False)
    swap.to_parquet(tmp_path / "a.parquet")
    swap.assign(Messages=json.dumps(cold)).to_csv(tmp_path / "json.csv", sep=";")
    (tmp_path / "both.jsonl").write_text(json.dumps({"messages": cold, "counterfactual_messages": warm}))
    (tmp_path / "preferences.jsonl").write_text(json.dumps({"chosen": cold, "rejected": warm}))
    for path in [*sorted(tmp_path.iterdir()), tmp_path / "exported.csv"]:
        mc.study(chat, path, tmp_path / f"{path.name}.out")
        study = mc.study(chat, path, tmp_path / f"{path.name}.out")  # resumed, which runs its rows again
        row = pd.read_parquet(tmp_path / f"{path.name}.out").iloc[0]
        assert torch.allclose(torch.tensor(row.scores_raw), expected, atol=1e-5), path.name
        assert json.loads(row.counterfactual_messages) == warm and "chat template" in study.notes[0]
        if path.name == "both.jsonl":
            study.to_csv(tmp_path / "exported.csv")


def test_a_study_of_messages_and_plain_texts_must_say_chat(chat, tmp_path):
    rows = [{"messages": messages()}, {"text": "Is it cold?"}, {"messages": "Hello"}]
    frame = pd.DataFrame(rows).assign(word="cold", replacement="warm")
    with pytest.raises(ValueError, match="Some rows are messages and some plain"):
        mc.study(chat, frame, tmp_path / "a")
    study = mc.study(chat, frame, tmp_path / "a", chat=True)
    assert len(study.to_frame()) == 2 and "not a list of messages" in study.skipped.reason[0]


def test_system_and_prefill_on_the_command_line(tiny_folder, tmp_path, capsys):
    folder, turns = tiny_folder("llama"), [("system", "Be brief."), ("user", "Is it cold?"), ("assistant", "It is")]
    expected = mc.concept_tree(mc.load(folder), [{"role": r, "content": c} for r, c in turns], "cold/warm")
    options = ["--model", str(folder), "--system", "Be brief.", "--prefill", "It is", "--json"]
    with pytest.raises(SystemExit):
        main(["tree", "Is it cold?", "cold/warm", *options])
    assert json.loads(capsys.readouterr().out) == json.loads(json.dumps(expected.to_dict()))
    (tmp_path / "a.csv").write_text("text,word,replacement\nIs it cold?,cold,warm\n")
    with pytest.raises(SystemExit):
        main(["study", str(tmp_path / "a.csv"), "--out", str(tmp_path / "a"), *options])
    assert torch.allclose(torch.tensor(pd.read_parquet(tmp_path / "a").scores_paper[0]), expected.scores[0], atol=1e-5)
