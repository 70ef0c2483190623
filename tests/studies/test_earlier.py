"""Folders that earlier releases wrote. The expected numbers are those that each release gave when it ran to the end."""

import json
import shutil
import warnings
from pathlib import Path

import pandas as pd
import pytest

import mindcraft_tl as mc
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


def test_version_1_resumes_with_its_cells_stripped(gpt2, copy):
    before = contents(folder := copy("study-v1-unfinished"))
    assert mc.Study.load(folder).rows_left == 2
    study = mc.study(gpt2, FILES / "unfinished.csv", folder)
    assert list(study.to_frame().branch_layer.fillna(-1)) == [6, -1, 4, 4] and list(study.skipped.row) == [5]
    assert before.items() <= contents(folder).items()


@pytest.mark.parametrize(("version", "reworded"), [(1, False), (2, False), (2, True)])
def test_it_resumes_with_its_endings_however_its_reasons_are_worded(version, reworded, gpt2, copy, monkeypatch):
    before = contents(folder := copy(f"study-v{version}-endings"))
    if reworded:
        monkeypatch.setattr("mindcraft_tl.base.swaps._not_found", lambda *_: ValueError("Other words."))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        study = mc.study(gpt2, FILES / "endings.csv", folder, **ENDINGS)
    assert any("cannot be checked" in str(each.message) for each in caught) == reworded
    assert list(study.to_frame().text[2:]) == ["She is tall..", "{} is a wet town."]
    assert study.scores[:, 6].tolist() == pytest.approx([0.8981, 0.9832, 0.9138, 0.9877], abs=2e-4)
    assert list(study.skipped.row) == [3, 7, 8] and before.items() <= contents(folder).items()


@pytest.mark.parametrize(
    ("old", "new", "reworded"),
    [
        ("wet,dry", "wet,big", False),
        ("cold,warm", "cold,big", True),
        ("Oslo", "Rome", True),
        (",Tall,", ",tall,", True),
    ],
    ids=["a row to come", "a finished row", "a carried cell", "a row that was unusable"],
)
def test_another_input_is_refused(old, new, reworded, gpt2, copy, tmp_path, monkeypatch):
    before = contents(folder := copy("study-v2-endings"))
    (tmp_path / "a.csv").write_text((FILES / "endings.csv").read_text().replace(old, new))
    if reworded:
        monkeypatch.setattr("mindcraft_tl.base.swaps._not_found", lambda *_: ValueError("Other words."))
    with pytest.raises(ValueError, match="input is '7 rows"):
        mc.study(gpt2, tmp_path / "a.csv", folder, **ENDINGS)
    assert contents(folder) == before


@pytest.mark.filterwarnings("ignore:This study goes on")
def test_version_2_goes_on_with_its_own_question(gpt2, copy):
    """Sets left out, the closing space kept, no foils, and a column of the user's called `predicted`."""
    folder = copy("study-v2-answers")
    for other in ({"answers": False}, {"columns": {"foil": "wrong_answers"}}, {"prepend_bos": False}):
        with pytest.raises(ValueError, match="has other settings or input"):
            mc.study(gpt2, FILES / "answers.jsonl", folder, method="causal", **other)
    with pytest.warns(UserWarning, match="as it was begun, without answers that are sets"):
        study = mc.study(gpt2, FILES / "answers.jsonl", folder, method="causal")
    frame = pd.read_parquet(folder)
    assert list(frame.effect) == pytest.approx([5.8224, 0.3749, 0.1937, 8.4240, 1.3241, 4.1722, 0.4753], abs=2e-3)
    assert list(frame.branch_layer) == [9, 9, 9, 10, 7, 10, 9] and not frame.solved[4]
    assert set(frame.predicted) == {"mine"} and "Two metrics are pooled" in repr(study)


def test_a_default_that_has_changed_does_not_change_the_study(gpt2, copy, monkeypatch):
    monkeypatch.setattr(gpt2.cfg, "default_prepend_bos", False)
    with pytest.warns(UserWarning, match="as it was begun, with {'prepend_bos': True"):
        study = mc.study(gpt2, FILES / "endings.csv", copy("study-v2-endings"), **ENDINGS)
    assert study.scores[2:, 6].tolist() == pytest.approx([0.9138, 0.9877], abs=2e-4)
