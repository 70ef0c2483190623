"""Studies with the methods that follow the output: "read" and "causal"."""

import json

import pandas as pd
import pytest
import torch
from explained import assert_explained

import mindcraft_tl as mc
from mindcraft_tl.cli.options import AnswerOptions, PromptOptions
from tests.cli.test_cli import run
from tests.studies.test_earlier import FILES
from tests.studies.test_runs import contents, llama, small_chunks, table  # noqa: F401


@pytest.mark.model
@pytest.mark.parametrize("method", ["read", "causal"])
def test_a_row_is_measured_as_its_tree_is(method, model, tmp_path, small_chunks):  # noqa: F811
    swaps = [mc.Swap("New York", "New Delhi"), mc.Swap("sea", "ocean"), mc.Swap("sea", "ink", 1)] * 2
    text, answers = "The sea at New York, and the sea ", ("a", mc.Foil([" b", " cd"]))
    rows = [{"text": text, **vars(swap), "answer": "a", "foil": [" b", " cd"]} for swap in swaps]
    study = mc.study(model, rows, tmp_path, method=method, ending="is ")
    tree = mc.concept_tree(model, text + "is ", swaps[:3], method, answers=answers)
    torch.testing.assert_close(study.scores[3:], tree.scores, atol=2e-3, rtol=1e-3)
    columns = ["branch_layer", "effect", "span_start", "span_end", "solved", "predicted"]
    pd.testing.assert_frame_equal(study.to_frame()[columns][:3], tree.to_frame()[columns], atol=1e-3)
    whole = contents(tmp_path)
    (tmp_path / "part-00000001.parquet").unlink()
    mc.study(model, rows, tmp_path, method=method, ending="is ")
    assert contents(tmp_path) == whole


def test_the_question_that_the_file_asks(gpt2, tmp_path):
    study = mc.study(gpt2, FILES / "answers.jsonl", tmp_path, method="causal")
    frame = study.to_frame().set_index("id")
    prompts = gpt2.to_tokens(["The capital of Spain is", "The capital of Peru is"])
    with torch.no_grad():
        probs = gpt2(prompts)[:, -1].softmax(-1)
    right, *wrong = (probs[:, gpt2.to_single_token(word)] for word in (" Madrid", " Lima", " Rome"))
    assert frame.effect["3"] == pytest.approx(float((sum(wrong) / right).log().diff()), abs=1e-3)
    assert json.loads(frame.foil["3"]) == [" Lima", " Rome"]
    assert (frame.branch_layer["5"], round(frame.effect["5"], 2)) == (9, 5.82)  # with a closing space
    assert (frame.text["8"], frame.answer["8"]) == ("The capital of France is", " Paris")
    assert frame.solved["6"] and frame.solved["1"] and not frame.predicted["1"]
    assert list(study.skipped.row) == [2, 7, 9] and "no answers, and other rows have" in study.skipped.reason[2]
    assert "Effects are on the answers given." in study.notes and "first choice" in repr(study)


def test_without_answers_every_row_has_the_other_metric(llama, tmp_path):  # noqa: F811
    rows = table(3).assign(answer=[" a", None, " a"], foil=[" b", None, None])
    assert list(mc.study(llama, rows, tmp_path / "a", method="causal").skipped.row) == [2, 3]
    with pytest.raises(ValueError, match="answers' checksum"):
        mc.study(llama, rows, tmp_path / "a", method="causal", answers=False)
    study = mc.study(llama, rows, tmp_path / "b", method="causal", answers=False)
    assert study.scores.equal(mc.study(llama, table(3), tmp_path / "c", method="causal").scores)
    assert "Effects are on the whole next-token distribution." in study.notes


def test_a_word_that_ends_the_prompt(capsys, llama, tiny_folder, tmp_path):  # noqa: F811
    pd.DataFrame({"text": "a red cat", "word": ["cat", "red"], "replacement": "ink"}).to_csv(tmp_path / "a.csv")
    command = ["study", tmp_path / "a.csv", "--method", "read", "--model", tiny_folder("llama"), "--json", "--out"]
    code, out, err = run(capsys, *command, tmp_path / "a")
    assert (code, json.loads(out)["pairs"]) == (0, 1) and "'cat' ends the prompt" in err and 'ending="."' in err
    rows = [{"text": "a red cat", "word": "cat", "replacement": "ink"}]
    with pytest.raises(ValueError, match="None of the input's 1 rows.*ending="):
        mc.study(llama, rows, tmp_path / "b", method="read")
    study = mc.study(llama, rows, tmp_path / "b", method="read", ending=".")
    assert study.skipped.empty and "cutting attention" in study.methods()


def test_an_effect_below_rounding_in_half_precision(tiny_folder, tmp_path):
    model = mc.load(tiny_folder("llama"), "bfloat16", "cpu")
    hooks = [("blocks.3.hook_resid_post", lambda stream, hook: torch.ones_like(stream))]
    study = mc.study(model, table(2), tmp_path, method="causal", fwd_hooks=hooks)
    assert "not measurable in bfloat16" in repr(study) and "no effect" not in repr(study).lower()
    assert study.columns["branch_layer"].word == "not measurable in bfloat16"


def test_the_templates_arguments_are_recorded_and_must_stay(tiny_folder, tmp_path):
    model = mc.load(tiny_folder("llama"), device="cpu")
    model.tokenizer.chat_template = "{{ mood }}" + model.tokenizer.chat_template
    study = mc.study(model, table(1), tmp_path, chat={"mood": "glad"})
    row = next(table(1).itertuples())
    tree = mc.concept_tree(model, row.text, [(row.word, row.replacement)], chat={"mood": "glad"})
    torch.testing.assert_close(study.scores, tree.scores)
    assert mc.Study.load(tmp_path).run.template_arguments == {"mood": "glad"}
    for other in ({"mood": "sad"}, True):
        with pytest.raises(ValueError, match="chat is {'mood': 'glad'} there"):
            mc.study(model, table(1), tmp_path, chat=other)


def test_sets_foils_and_template_arguments_on_the_command_line(capsys, llama, tiny_folder):  # noqa: F811
    command = ["tree", "a red cat", "red/old", "--method", "read", "--model", tiny_folder("llama"), "--answer", " a"]
    expected = mc.concept_tree(llama, "a red cat", "red/old", "read", answers=(" a", mc.Foil([" b", " c"])))
    assert run(capsys, *command, "--foil", " b", "--foil", " c")[:2] == (0, f"{expected}\n")
    assert "--counterfactual-answer or --foil" in run(capsys, *command)[2]
    assert "NAME=VALUE" in run(capsys, *command, "--chat-argument", "think")[2]
    assert AnswerOptions(answer=["a", "b"], counterfactual_answer=["c"]).chosen() == (("a", "b"), "c")
    typed = PromptOptions(chat_argument=["enable_thinking=False", "effort=high"])
    assert typed.arguments["chat"] == {"enable_thinking": False, "effort": "high"}


def test_every_column_is_explained():
    study = mc.Study.load(FILES / "study-v3")
    assert_explained(study, study.summary(), study.skipped)
    for result in (study.survival(), study.tree(), study.differences("id"), study.compare(study)):
        assert_explained(result)
