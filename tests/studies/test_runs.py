"""Running a study: its numbers, its folder, kills, and two processes."""

import csv
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import plain
import psutil
import pytest
import tiny
import torch

import mindcraft_tl as mc
from mindcraft_tl.studies import run as runner
from tests.cli.test_cli import run

WORDS = ["cat", "dog", "red", "old", "sea", "run", "tax", "ink"]


def table(rows):
    rng, made = random.Random(0), []
    for _ in range(rows):
        words = rng.sample(WORDS, 5)
        made.append((" ".join(words[:4]) + ".", rng.choice(words[:4]), words[4], rng.choice("ab")))
    return pd.DataFrame(made, columns=["text", "word", "replacement", "group"])


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(runner, "CHUNK_ROWS", 4)


@pytest.fixture(scope="module")
def llama(tiny_folder):
    return mc.load(tiny_folder("llama"), device="cpu")


@pytest.mark.model
@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral-window"])
def test_scores_equal_plain_transformers(name, load_tiny, tiny_folder, tmp_path, small_chunks):
    model, hf = load_tiny(name), tiny.plain_model(tiny_folder(name))
    study = mc.study(model, table(10), tmp_path, k=5, tau=0.95, prepend_bos=False)
    frame, bases = pd.read_parquet(tmp_path), plain.bases(plain.value_matrices(hf))
    assert list(frame.id) == [str(n) for n in range(1, 11)] and list(frame.group) == list(table(10).group)
    for row, raw_layer in zip(frame.itertuples(), study.rescore(method="raw").to_frame().branch_layer, strict=True):
        a, b = (plain.values(hf, tiny.tokenizer().encode(text)) for text in (row.text, row.counterfactual))
        paper, raw = plain.paper_scores(a, b, bases, 5), plain.raw_scores(a, b)
        expected = [paper, raw, plain.paper_scores(a, b, bases, 10**6)]
        np.testing.assert_allclose([row.scores_paper, row.scores_raw, row.scores_stable], expected, atol=1e-3)
        found = [None if pd.isna(layer) else layer for layer in (row.branch_layer, raw_layer)]
        assert found == [plain.first_below(paper, 0.95), plain.first_below(raw, 0.99)]
        assert row.distance_from_end == len(os.path.commonprefix([row.text[::-1], row.counterfactual[::-1]]))
    pd.testing.assert_frame_equal(study.to_frame(), frame, check_dtype=False)


@pytest.mark.model
def test_hooks_and_chat_act_as_in_a_tree(model, tmp_path):
    hooks, rows = [("blocks.1.hook_resid_pre", lambda x, hook: x.index_fill(1, torch.tensor([3]), 0))], table(2)
    study = mc.study(model, rows, tmp_path, method="stable", chat=True, fwd_hooks=hooks)
    for row, scores in zip(rows.itertuples(), study.scores, strict=True):
        tree = mc.concept_tree(model, row.text, [(row.word, row.replacement)], "stable", chat=True, fwd_hooks=hooks)
        torch.testing.assert_close(scores, tree.scores[0])
    with pytest.raises(ValueError, match="do not reproduce"):
        mc.study(model, rows, tmp_path, method="stable", chat=True, fwd_hooks=[(hooks[0][0], lambda x, hook: x * 0.1)])


def test_no_row_vanishes(llama, tmp_path):
    texts = [("a cat", "a dog"), ("a" * 300, "b"), ("a\u00a0cat.", "a dog."), (None, "x")]
    rows = pd.DataFrame(texts, columns=["text", "counterfactual"]).assign(branch_layer=[7, 8, 9, 10])
    study = mc.study(llama, rows, tmp_path)
    assert list(study.skipped.row) == [2, 4] and "context window" in study.skipped.reason[0]
    assert pd.read_parquet(tmp_path)[["ends_differ", "input_branch_layer"]].values.tolist() == [[True, 7], [False, 9]]
    assert "2 unusable rows" in repr(study) and "leave out 1 of 2 pairs" in study.finding()
    assert "no-break space" in repr(study)


def test_suggested_pairs(llama, tmp_path):
    text = "The old pilot flew north on Monday"
    frame = mc.study(llama, [{"text": text}], tmp_path, suggest=2, ending=".").to_frame()
    assert list(frame.counterfactual) == [swap.apply(text) + "." for swap in mc.suggest_pairs(llama, text, 2)]
    assert list(frame.id) == ["1#1", "1#2"]


def test_other_settings_input_or_weights_are_refused(llama, tiny_folder, tmp_path):
    mc.study(llama, table(5), tmp_path)
    before, edited = contents(tmp_path), mc.load(tiny_folder("llama"), device="cpu")
    edited.blocks[2].mlp.out.weight.data[0, 0] += 1e-3
    for model, rows, options, message in [
        (llama, table(5), {"k": 9}, "k is 10 there and 9 here"),
        (llama, table(5), {"tau": 0.5}, "tau is 0.9 there.*rescore"),
        (llama, table(5), {"prepend_bos": False}, "prepend_bos"),
        (llama, table(6), {}, "input is '5 rows"),
        (llama, table(5).assign(group="c"), {}, "input is"),
        (edited, table(5), {}, "weights differ"),
    ]:
        with pytest.raises(ValueError, match=message):
            mc.study(model, rows, tmp_path, **options)
    assert len(mc.study(llama, table(5), tmp_path).scores) == 5 and contents(tmp_path) == before


def test_a_folder_of_other_files_is_left_alone(llama, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="holds other files"):
        mc.study(llama, table(2), tmp_path)
    with pytest.raises(ValueError, match="no study in"):
        mc.Study.load(tmp_path)
    assert contents(tmp_path) == {Path("notes.txt"): b"mine"}


def test_a_stop_before_each_write(llama, tmp_path, small_chunks, monkeypatch):
    rows, replace = table(10).assign(word=lambda frame: frame.word.mask(frame.index == 5, "absent")), Path.replace
    mc.study(llama, rows, tmp_path / "whole")
    for writes in range(5):  # the manifest, three parts, and one file of unusable rows
        left, out = iter(range(writes)), tmp_path / str(writes)
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(
                Path, "replace", lambda *a, left=left: sys.exit() if next(left, None) is None else replace(*a)
            )
            patch.setattr(Path, "unlink", lambda *a, **k: None)  # a killed process cleans nothing up
            mc.study(llama, rows, out)
        if writes:
            assert "Unfinished" in repr(mc.Study.load(out))
        mc.study(llama, rows, out)
        assert contents(out) == contents(tmp_path / "whole")


def test_damage_is_noticed_and_repaired(llama, tmp_path, small_chunks):
    mc.study(llama, table(10), tmp_path)
    whole, part = contents(tmp_path), tmp_path / "part-00000001.parquet"
    for damaged in (part.read_bytes()[:-9], whole[Path("part-00000000.parquet")]):
        part.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"00001\.parquet' is damaged.*Delete it"):
            mc.Study.load(tmp_path)
    part.unlink()
    mc.study(llama, table(10), tmp_path)
    assert contents(tmp_path) == whole


@contextmanager
def running(command, out, parts):
    """Freezes the command once `out` has `parts` parts, and kills it on leaving."""
    process = psutil.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.DEVNULL)
    try:
        while len(list(out.glob("part-*"))) < parts:
            assert process.poll() is None
            time.sleep(0.002)
        for each in process.children(recursive=True) or [process]:
            each.send_signal(signal.SIGSTOP)
        yield
    finally:
        everyone = [*process.children(recursive=True), process]
        for each in everyone:
            each.kill()
        process.wait()
        psutil.wait_procs(everyone, timeout=1)


@pytest.mark.long
def test_real_kills_a_second_run_and_two_processes(llama, tiny_folder, tmp_path):
    source, out = tmp_path / "pairs.csv", tmp_path / "out"
    table(128 * 14 + 5).to_csv(source, index=False)
    study = [str(Path(sys.executable).with_name("mindcraft")), "study", source, "--out", out, "--device", "cpu"]
    study += ["--model", tiny_folder("llama"), "--json"]
    two = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    two += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--no-python", *study]

    with running(study, out, 1):
        before = contents(out)
        with pytest.raises(ValueError, match="Another run is writing"):
            mc.study(llama, source, out)
        assert contents(out) == before
    first = mc.Study.load(out).rows_left
    with running(two, out, len(list(out.glob("part-*"))) + 3):
        pass
    assert first > mc.Study.load(out).rows_left > 0
    shutil.copytree(out, tmp_path / "alone")
    assert json.loads(subprocess.check_output(two))["pairs"] == 128 * 14 + 5

    whole = mc.study(llama, source, tmp_path / "whole").to_frame()
    for resumed in (pd.read_parquet(out), mc.study(llama, source, tmp_path / "alone").to_frame()):
        pd.testing.assert_frame_equal(resumed, whole, check_dtype=False, atol=1e-5)


def test_command_line(capsys, llama, tiny_folder, tmp_path):
    nasty = ["=1+1", "</script><s>$x$"]
    rows = table(41).assign(group=np.resize(nasty, 41), **{"@note": " -2"}).rename(columns={"text": "Prompt"})
    rows.loc[40, "word"] = "<b>absent"
    rows.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    command = ["study", tmp_path / "a.jsonl", "--out", tmp_path / "out", "--text-column", "prompt"]
    files = ["--csv", tmp_path / "a.csv", "--report", tmp_path / "a.html", "--figure", tmp_path / "a.svg"]
    code, out, err = run(capsys, *command, "--model", tiny_folder("llama"), *files)
    study = mc.Study.load(tmp_path / "out")
    assert (code, out) == (0, f"{study}\n") and "Row 41 of a.jsonl is left out" in err
    assert json.loads(json.dumps(study.to_dict()))["groups"][0]["pairs"] == 20

    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        exported = list(csv.DictReader(file))
    assert {(row["group"], row["'@note"]) for row in exported} == {("'=1+1", "' -2"), (nasty[1], "' -2")}
    assert [row["branch_layer"] for row in exported] == list(study.to_frame().branch_layer.astype("string").fillna(""))
    np.testing.assert_allclose([float(row["scores_paper_2"]) for row in exported], study.scores[:, 2])
    page = study.report(tmp_path / "b.html", study.rescore(method="raw")).read_text()
    assert page.count('<section class="mc-evidence">') == 4 and "&lt;b&gt;absent" in page and "<s>" not in page

    for extra, message in [
        (["--k", 3], "k is 10 there"),
        (["--csv", tmp_path / "a.jsonl"], "is the input"),
        (["--csv", tmp_path / "out/a.csv"], "inside the study's folder"),
        (["--group-column", "kind"], "no column 'kind'"),
    ]:
        code, out, err = run(capsys, *command, *extra, "--model", tmp_path / "never loaded")
        assert (code, out, err.count("\n")) == (2, "", 1) and message in err


def test_in_bfloat16_another_ablated_head_is_refused(tiny_folder, tmp_path, small_chunks):
    model = mc.load(tiny_folder("llama"), "bfloat16", "cpu")

    def without(head):
        return [("blocks.2.attn.hook_z", lambda z, hook: z.index_fill(2, torch.tensor([head]), 0))]

    mc.study(model, table(6), tmp_path, fwd_hooks=without(0))
    whole = contents(tmp_path)
    (tmp_path / "part-00000001.parquet").unlink()
    with pytest.raises(ValueError, match="do not reproduce"):
        mc.study(model, table(6), tmp_path, fwd_hooks=without(3))
    mc.study(model, table(6), tmp_path, fwd_hooks=without(0))
    assert contents(tmp_path) == whole


@pytest.mark.parametrize(
    "other",
    [{"prepend_bos": True}, {"chat": True}, {"fwd_hooks": [("blocks.1.hook_resid_pre", lambda x, hook: -x)]}],
    ids=lambda other: next(iter(other)),
)
def test_a_part_from_a_study_with_other_settings_is_refused(llama, tmp_path, other):
    mc.study(llama, table(3), tmp_path / "ours", prepend_bos=False)
    mc.study(llama, table(3), tmp_path / "theirs", **other)
    shutil.copy(tmp_path / "theirs/part-00000000.parquet", tmp_path / "ours")
    with pytest.raises(ValueError, match="from elsewhere"):
        mc.Study.load(tmp_path / "ours")
