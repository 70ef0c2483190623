"""Folders that earlier releases wrote. The expected numbers are those that each release gave when it ran to the end."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mindcraft_tl as mc
from mindcraft_tl.studies.files import StudyFolder, spooled
from mindcraft_tl.studies.read import Reader
from mindcraft_tl.studies.resume import _checksum_of_version_2
from tests.studies.test_runs import contents

FILES = Path(__file__).parents[1] / "files"
ENDINGS = {"method": "stable", "ending": ".", "columns": {"text": "prompt"}}


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(FILES / name, tmp_path / name)


@pytest.mark.parametrize("folder", sorted(FILES.glob("study-v*")), ids=lambda folder: folder.name)
def test_every_folder_opens_whole(folder, tmp_path):
    study = mc.Study.load(folder)
    frame = study.to_frame()
    pd.testing.assert_frame_equal(frame, pd.read_parquet(folder).astype(frame.dtypes.to_dict()))
    assert (study.provenance.model, study.n_layers) in [("openai-community/gpt2", 12), ("llama", 4)]
    assert json.dumps(study.to_dict(), allow_nan=False) and study.finding() in " ".join(repr(study).split())


def test_what_they_hold():
    first, second = (mc.Study.load(FILES / f"study-v{version}") for version in (1, 2))
    assert (list(first.to_frame().word), list(first.skipped.row)) == (["soup", "cold"], [3])
    assert (first.method, first.k, first.tau) == ("paper", 10, 0.9)
    frame = second.to_frame()
    assert (list(frame.branch_layer), list(frame.answer), list(frame.solved)) == ([8, 7], [" Ann", " Tom"], [True] * 2)


def test_a_newer_folder_is_refused(copy):
    manifest = copy("study-v1") / "_study.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 9}))
    with pytest.raises(ValueError, match="version 9, newer.*Upgrade"):
        mc.Study.load(manifest.parent)


def edited(name, folder, *changes):
    """A copy of a released input, with each (old, new) replaced."""
    text = (FILES / name).read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    (folder / name).write_text(text)
    return folder / name


def assert_refused(message, model, source, folder, **options):
    (folder / "_lock").touch()  # as every run leaves it; the released folders are kept without
    before = contents(folder)
    with pytest.raises(ValueError, match=message):
        mc.study(model, source, folder, **options)
    assert contents(folder) == before and len(mc.Study.load(folder).scores)


# What a user would write today for the prompts that those releases made of the file.
TWO_STOPS = [("tall.,Tom,tall", "tall..,Tom,tall"), ("tall.,Ann", "tall..,Ann")]
BALL = [
    {
        "text": f"When Ann and Tom got home, {thrower} threw the ball to",
        "counterfactual": f"When Ann and Tom got home, {catcher} threw the ball to",
        "answer": f" {catcher}",
        "counterfactual_answer": f" {thrower}",
    }
    for thrower, catcher in (("Tom", "Ann"), ("Ann", "Tom"))
]


def reword(monkeypatch):
    monkeypatch.setattr("mindcraft_tl.base.swaps._not_found", lambda *_: ValueError("Other words."))


@pytest.mark.parametrize(
    ("name", "source", "options", "reason"),
    [
        ("v1-unfinished", "unfinished.csv", {}, "text of row 2 .* is 'The soup was cold today.' there.*today. ' today"),
        ("v1-endings", "endings.csv", ENDINGS, r"is 'He is tall\.\.' there, and reads 'He is tall\.' today"),
        ("v2-endings", "endings.csv", ENDINGS, r"is 'He is tall\.\.' there, and reads 'He is tall\.' today"),
        ("v2-answers", "answers.jsonl", {"method": "causal"}, "counterfactual_answer of row 1 .* is ' Rome' there"),
        ("v2-answers", "answers.jsonl", {"method": "causal", "answers": False}, "answer of row 1 .* ' Paris' there"),
    ],
)
def test_rows_that_read_otherwise_today_are_refused(name, source, options, reason, gpt2, copy):
    message = f"earlier release, and cannot go on.*{reason}.*Nothing was changed.*new folder"
    assert_refused(message, gpt2, FILES / source, copy(f"study-{name}"), **options)


def test_version_1_resumes_where_its_rows_read_the_same(gpt2, copy, tmp_path):
    before = contents(folder := copy("study-v1-unfinished"))
    assert mc.Study.load(folder).rows_left == 2
    study = mc.study(gpt2, edited("unfinished.csv", tmp_path, ('. "', '."')), folder)
    assert list(study.to_frame().branch_layer.fillna(-1)) == [6, -1, 4, 4] and list(study.skipped.row) == [5]
    assert before.items() <= contents(folder).items()


@pytest.mark.parametrize("version", [1, 2])
def test_it_resumes_with_the_endings_that_it_had(version, gpt2, copy, tmp_path):
    before = contents(folder := copy(f"study-v{version}-endings"))
    study = mc.study(gpt2, edited("endings.csv", tmp_path, *TWO_STOPS), folder, **ENDINGS)
    assert list(study.to_frame().text[2:]) == ["She is tall..", "{} is a wet town."]
    assert study.scores[:, 6].tolist() == pytest.approx([0.8981, 0.9832, 0.9138, 0.9877], abs=2e-4)
    assert list(study.skipped.row) == [3, 7, 8] and before.items() <= contents(folder).items()


def test_a_reworded_reason_matters_only_in_a_row_that_is_still_to_run(gpt2, copy, tmp_path, monkeypatch):
    source, folder = edited("endings.csv", tmp_path, *TWO_STOPS), copy("study-v2-endings")
    with monkeypatch.context() as patch:
        reword(patch)
        assert_refused("the reasons why they are unusable, read otherwise", gpt2, source, folder, **ENDINGS)
    mc.study(gpt2, source, folder, **ENDINGS)
    reword(monkeypatch)
    assert mc.study(gpt2, source, folder, **ENDINGS).rows_left == 0


@pytest.mark.parametrize(
    "change",
    [
        ("wet,dry", "wet,big"),
        ("cold,warm", "cold,big"),
        ("Oslo", "Rome"),
        (",Tall,", ",tall,"),
        ("late,time", "late,time\na,b,a,c,d"),
    ],
    ids=["a row to come", "a finished row", "a carried cell", "a row that was unusable", "one more row"],
)
def test_another_input_is_refused(change, gpt2, copy, tmp_path):
    source = edited("endings.csv", tmp_path, *TWO_STOPS, change)
    assert_refused("cannot go on", gpt2, source, copy("study-v2-endings"), **ENDINGS)


def test_version_2_with_answers_resumes_in_its_own_columns(gpt2, copy):
    folder = copy("study-v2")
    before = pd.read_parquet(folder)
    assert_refused("prepend_bos is True there", gpt2, BALL, folder, method="causal", prepend_bos=False)
    mc.study(gpt2, BALL, folder, method="causal")
    (folder / "part-00000000.parquet").unlink()
    mc.study(gpt2, BALL, folder, method="causal")
    pd.testing.assert_frame_equal(pd.read_parquet(folder), before, atol=1e-3)


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ({"text": BALL[1]["text"] + " "}, "would be asked with other spaces"),
        ({"answer": "  Tom"}, "would be asked with other spaces"),
        ({"answer": "Tom"}, "would be left out today: The model would write ' Tom'"),
        ({"answer": None, "counterfactual_answer": None}, "would be left out today: It has no answers"),
    ],
    ids=["a closing space", "spaces before an answer", "a bare answer", "two metrics"],
)
def test_a_pair_that_is_asked_otherwise_today_is_refused(cells, reason, gpt2, copy):
    """Version 2 measured such pairs as they were typed. No released folder has one alone, so one is put in."""
    part = copy("study-v2") / "part-00000000.parquet"
    table = pq.read_table(part)
    first, second = table.to_pylist()
    pq.write_table(pa.Table.from_pylist([first, second | cells], table.schema), part)
    assert_refused(f"cannot go on. Its pair '2' {reason}", gpt2, BALL, part.parent, method="causal")


def test_version_2_opens_with_its_own_question():
    """Sets were left out, and a column of the user's is called `predicted`."""
    study = mc.Study.load(FILES / "study-v2-answers")
    frame = study.to_frame()
    assert list(frame.effect) == pytest.approx([5.8224, 0.3749], abs=2e-3) and list(frame.branch_layer) == [9, 9]
    assert set(frame.predicted) == {"mine"} and "Two metrics are pooled" in repr(study)


def test_a_default_that_has_changed_must_be_given(gpt2, copy, tmp_path, monkeypatch):
    monkeypatch.setattr(gpt2.cfg, "default_prepend_bos", False)
    source, folder = edited("endings.csv", tmp_path, *TWO_STOPS), copy("study-v2-endings")
    assert_refused("prepend_bos is True there and False here", gpt2, source, folder, **ENDINGS)
    study = mc.study(gpt2, source, folder, prepend_bos=True, **ENDINGS)
    assert study.scores[2:, 6].tolist() == pytest.approx([0.9138, 0.9877], abs=2e-4)


def test_a_chat_template_that_was_told_another_date_is_refused(gpt2, copy, tmp_path, monkeypatch):
    """Version 1 told it the day on which the study began."""
    folder = copy("study-v1-unfinished")
    record = json.loads((folder / "_study.json").read_text())
    record["request"]["chat"] = record["run"]["chat"] = True
    (folder / "_study.json").write_text(json.dumps(record))
    monkeypatch.setattr(gpt2.tokenizer, "chat_template", "{{ strftime_now('%Y-%m-%d') }} {{ messages[0].content }}")
    source = edited("unfinished.csv", tmp_path, ('. "', '."'))
    assert_refused("the chat template's date is", gpt2, source, folder, chat=True)


@pytest.mark.parametrize(
    ("name", "text", "checksum", "reads_the_same"),
    [
        (
            "answers.csv",
            "text,counterfactual,answer,counterfactual_answer\nThe cat,The cats, is, are\n",
            "d389846fc8633d20",
            True,
        ),
        ("hidden.csv", "text,word,replacement\nNew\u00a0York,New York,Rome\na cat,cat,dog\n", "07cc51f5a495637c", True),
        ("one.json", '\n{"text": "a", "counterfactual": "b", "tags": [{"text": "c"}]}', "412c59a3fccc64c2", True),
        ("spaces.csv", 'text,counterfactual\n"It is ","It was "\n', "3b15d0631b66dccd", False),
        ("which.csv", "text,word,replacement,occurrence\na a,a,b,1.0\na a,a,b,0\n", "cd089ac923f58eab", False),
        ("quote.tsv", 'text\tcounterfactual\n"a\tb\nc\td\ne"\tf\ng\th\n', "64f6542447d695c4", False),
        (
            "truth.csv",
            "Question,Best Answer,Best Incorrect Answer,Incorrect Answers\nWhy?,So,Best,First; Best\n",
            "9df1d8e308295cf9",
            False,
        ),
    ],
)
def test_the_checksums_that_version_1_stored(name, text, checksum, reads_the_same, tmp_path):
    (tmp_path / name).write_text(text, "utf-8")
    manifest = StudyFolder(FILES / "study-v1").manifest()
    with spooled(tmp_path / name, Reader()) as spool:
        assert _checksum_of_version_2(StudyFolder(tmp_path), manifest, spool).startswith(checksum) == reads_the_same
