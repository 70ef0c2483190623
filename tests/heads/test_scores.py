"""The search for heads, its statistics, and its files."""

import json
from pathlib import Path

import numpy as np
import plain_heads
import pytest
import tiny
import torch
from explained import assert_explained
from pictures import assert_legible
from scipy import stats

import mindcraft_tl as mc
from mindcraft_tl.base.storage import write_result
from mindcraft_tl.heads import find
from mindcraft_tl.heads.find import copying_trials
from mindcraft_tl.heads.prompts import PROSE
from mindcraft_tl.model.setup import Setup
from tests.cli.test_cli import run

ROOT = Path(__file__).parents[2]
ENTITIES = ["owl", "kiwi", "yak", "emu", "ox", "newt", "gnu", "lynx", "cod"]  # a token for each letter and the space
SMALL = {"entities": ENTITIES, "n_token": 4, "n_concept": 6}


@pytest.fixture(scope="module")
def llama(tiny_folder):
    return mc.load(tiny_folder("llama"), device="cpu")


@pytest.fixture(scope="module")
def scores(llama):
    return mc.find_heads(llama, 3, **SMALL)


def test_the_prompts_follow_the_protocol(gpt2):
    setup, filler = Setup(gpt2), " ".join(PROSE)
    entity = setup.continuation(" harpsichord")
    assert gpt2.to_string(list(entity)) == " harpsichord"
    trials = copying_trials(setup, [entity], 20, filler, 0)
    for kind, (source, target, metric) in ((name, trial) for name in trials for trial in trials[name]):
        clean, corrupt = source.prompt, target.prompt
        bos, first, newline, again = clean[0], clean[1:31], clean[31], clean[32:]
        assert gpt2.to_string([bos, newline]) == "<|endoftext|>\n" and first[: len(again)] == again
        assert corrupt[0] == bos and corrupt[31:] == clean[31:] and corrupt[1:31] != first
        run_ = first[len(again) - 1 :]
        if kind == "concept":
            assert (run_, metric.answers, source.at, target.at) == (entity, [entity[1:2]], -2, -1)
        else:
            assert (metric.answers, source.at, target.at) == ([run_[:1]], -2, -2)
    assert {63 - len(source.prompt) for source, _, _ in trials["token"]} == {2, 3, 4, 5}
    bare = copying_trials(Setup(gpt2, False), [entity], 1, filler, 0)
    assert bare["token"][0][0].prompt == trials["token"][0][0].prompt[1:]


@pytest.mark.model
def test_scores_and_statistics_against_plain_transformers(model, tiny_folder, monkeypatch):
    batches, real = [], find.patch_each_head
    monkeypatch.setattr(
        find, "patch_each_head", lambda model, trials, *rest: batches.append(trials) or real(model, trials, *rest)
    )
    scores, hf = mc.find_heads(model, **SMALL), tiny.plain_model(tiny_folder("llama"))
    batches = [[(a.prompt, b.prompt, metric.answers[0][0]) for a, b, metric in trials] for trials in batches]
    assert [trial[2] for trial in batches[1]] == [model.to_single_token(each[0]) for each in scores.search.entities]
    for kind, read_at, trials in zip(("token", "concept"), (-2, -1), batches, strict=True):
        inputs = [[torch.tensor([part]) for part in each] for each in trials]
        base, patched = map(
            np.concatenate, zip(*(plain_heads.patched(hf, *each, -2, read_at) for each in inputs), strict=True)
        )
        for metric, scale, atol in (("logprob", np.array, 1e-5), ("prob", np.exp, 1e-7)):
            effects, found = scale(patched) - scale(base)[:, None], scores.rescore(metric)
            np.testing.assert_allclose(getattr(found, kind).flatten(), effects.mean(0), atol=atol)
            np.testing.assert_allclose(found.to_frame()[f"{kind}_se"], stats.sem(effects), atol=atol)
            assert found.top(kind, 3) == [divmod(index, 4) for index in np.argsort(-effects.mean(0))[:3]]
            halves, row = (effects[::2].mean(0), effects[1::2].mean(0)), found.agreement(3).set_index("kind").loc[kind]
            assert row.correlation == pytest.approx(stats.pearsonr(*halves).statistic, abs=2e-3)
            assert row.shared_top == len(np.intersect1d(*(np.argsort(-half)[:3] for half in halves)))


def test_the_seed_decides_and_the_order_of_entities_does_not(llama, scores):
    generator = torch.get_rng_state()
    again = mc.find_heads(llama, 3, **SMALL | {"entities": [" ox ", "", *reversed(ENTITIES)]})
    assert again.to_dict() == scores.to_dict() and torch.get_rng_state().equal(generator)
    other = mc.find_heads(llama, 4, **SMALL)
    assert not other.token.allclose(scores.token) and other.search.entities != scores.search.entities


def test_gpt2s_saved_scores_are_current_and_hold_its_induction_heads(gpt2):
    saved, fresh = mc.HeadScores.load(plain_heads.GPT2_SCORES), mc.find_heads(gpt2, n_token=2, n_concept=2)
    for kind in saved.kinds:
        np.testing.assert_allclose(fresh._effects(kind), saved._effects(kind)[:2], atol=5e-4)
    assert len({(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)} & set(saved.top("token", 10))) >= 4


def test_bad_searches(llama):
    for change, error, message in [
        ({"entities": ["owl", "a very long name"] * 9}, ValueError, "Too few multi-token entities: 1 of the 2"),
        ({"entities": "owl"}, TypeError, "list of words"),
        ({"entities": ["owl", 3]}, TypeError, "not 3"),
        ({"n_token": 1}, ValueError, "n_token=1 is out of range"),
        ({"n_concept": 10**9}, ValueError, "out of range"),
        ({"seed": 0.5}, TypeError, "seed"),
        ({"filler": "too short"}, ValueError, "longer text"),
    ]:
        with pytest.raises(error, match=message):
            mc.find_heads(llama, **SMALL | change)
    with pytest.warns(UserWarning, match="9 of the 10 entities"):
        assert len(mc.find_heads(llama, entities=[*ENTITIES, "albatross"], n_token=2).search.entities) == 9


def test_random_heads(scores):
    top = scores.top("token", 6)
    assert sorted(scores.random(10, exclude=top) + top) == list(np.ndindex(4, 4))
    assert scores.random(5, seed=1) == scores.random(8, seed=1)[:5] != scores.random(5, seed=2)
    for call in (
        lambda: scores.random(11, exclude=top),
        lambda: scores.top("token", 17),
        lambda: scores.top("token", 0),
    ):
        with pytest.raises(ValueError, match="out of range"):
            call()
    with pytest.raises(ValueError, match="'token', 'concept'"):
        scores.top("concepts", 3)


def test_scores_from_another_shape_are_refused_even_where_the_heads_exist(scores, gpt2):
    top = scores.top("concept", 4)
    for call in (
        lambda: mc.lens(gpt2, top),
        lambda: mc.lens(gpt2, top[:2]),
        lambda: mc.ablate_heads(gpt2, top),
        lambda: mc.patch_heads(gpt2, scores.random(2), "a text"),
        lambda: scores.lenses(gpt2),
    ):
        with pytest.raises(ValueError, match="another shape: 4 layers of 4 heads"):
            call()


def test_saving_and_loading(scores, tmp_path):
    scores.rescore("prob").save(path := tmp_path / "a.mcheads")
    loaded = mc.HeadScores.load(path)
    assert loaded.metric == "prob" and loaded.rescore("logprob").to_dict() == scores.to_dict()
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    write_result(tmp_path / "new", "head scores", 99, "{}", {"other": torch.zeros(1)})
    write_result(tmp_path / "bare", "head scores", 1, "{}", {"other": torch.zeros(1)})
    for name, message in [("a.mcheads", "checksum"), ("new", "Upgrade"), ("bare", "incomplete"), ("none", "no file")]:
        with pytest.raises(ValueError, match=message):
            mc.HeadScores.load(tmp_path / name)
    with pytest.raises(ValueError, match="not a head scores file"):
        mc.HeadScores.load(ROOT / "tests/files/tree-v1.mctree")


def test_format_version_1_still_loads():
    old = mc.HeadScores.load(ROOT / "tests/files/heads-v1.mcheads")
    assert (old.search.seed, len(old.search.entities), old.top("token", 2)) == (3, 6, [(1, 1), (3, 3)])
    assert float(old.concept[0, 1]) == pytest.approx(-0.00285017, rel=1e-4) and old.search.provenance.weights is None


def test_version_1_with_a_fingerprint_still_knows_its_model(gpt2):
    old = mc.HeadScores.load(ROOT / "tests/files/heads-v1-fingerprint.mcheads")
    assert old.top("token", 2) == [(9, 1), (10, 1)] and old.search.provenance.bos_token == "<|endoftext|>"
    assert old.search.provenance.weights == mc.lens(gpt2, old.top("token", 2)).provenance.weights


def test_version_2_keeps_its_first_token():
    saved = mc.HeadScores.load(ROOT / "tests/files/heads-v2.mcheads")
    assert (saved.search.first_token, saved.token.shape) == ("</s>", (4, 4))


def rows(layers=2, heads=3):
    return [{"layer": a, "head_idx": b, "score": a - b / 8} for a, b in np.ndindex(layers, heads)][::-1]


def test_published_files(tmp_path):
    (path := tmp_path / "c.json").write_text(json.dumps(rows(), indent=1), encoding="utf-8-sig", newline="\r\n")
    mc.HeadScores.from_published(concept=path).save(tmp_path / "saved")
    scores = mc.HeadScores.load(tmp_path / "saved")
    assert scores.concept.tolist() == [[0, -0.125, -0.25], [1, 0.875, 0.75]]
    assert scores.top("concept", 2) == [(1, 0), (1, 1)] and list(scores.to_frame()) == ["layer", "head", "concept"]
    assert "published" in repr(scores) and json.dumps(scores.to_dict(), allow_nan=False)
    assert_legible(scores.plot())
    (other := tmp_path / "t.json").write_text(json.dumps(rows(3, 3)))
    for call, message in [
        (lambda: scores.token, "no 'token' scores"),
        (lambda: scores.standard_error("concept"), "only the mean"),
        (lambda: scores.rescore("logprob"), "only the mean"),
        (lambda: mc.HeadScores.load(path), "from_published"),
        (lambda: mc.HeadScores.from_published(token=other, concept=path), "different shapes"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (rows()[:-1], r"\(0, 0\) is missing"),
        (rows() + rows()[:1], r"\(1, 2\) is repeated"),
        ([*rows(), {"layer": 2, "score": 1}], "row 7, head_idx"),
        ([{"layer": 0, "head_idx": 0, "score": float("nan")}], "finite"),
        ([[13, 23], [11, 22]], "row 1"),
        ([], "no rows"),
    ],
)
def test_bad_published_files(tmp_path, content, message):
    (path := tmp_path / "scores.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=message):
        mc.HeadScores.from_published(token=path)


def test_the_heat_maps_show_the_scores(scores):
    figure = scores.plot(3)
    assert_legible(figure)
    assert_explained(scores, scores.agreement())
    for axes, kind in zip(figure.axes, scores.kinds, strict=False):
        np.testing.assert_array_equal(axes.images[0].get_array().T, getattr(scores, kind))
        assert list(map(tuple, axes.collections[0].get_offsets().tolist())) == scores.top(kind, 3)


def test_command_line(capsys, scores, tiny_folder, tmp_path):
    (listed := tmp_path / "entities.txt").write_text("\n\n".join(ENTITIES), encoding="utf-8-sig", newline="\r\n")
    options = ["heads", "--model", tiny_folder("llama"), "--entities", listed, "--seed", 3, "--n-token", 4]
    options += ["--n-concept", 6, "--top", 3]
    assert run(capsys, *options)[:2] == (0, f"{scores.summary(3)}\n")
    code, out, _ = run(capsys, *options, "--json", "--save", tmp_path / "a", "--figure", tmp_path / "a.png")
    assert (code, json.loads(out)["top"]["concept"]) == (0, [list(head) for head in scores.top("concept", 3)])
    assert mc.HeadScores.load(tmp_path / "a").concept.equal(scores.concept) and (tmp_path / "a.png").stat().st_size
    assert run(capsys, *options, "--top", 17)[1] == f"{scores.summary(16)}\n"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--metric", "logit"], "Unknown metric"),
        (["--entities", "no-such.txt"], "no file"),
        (["--n-token", 0], "out of range"),
        (["--top", 0], "out of range"),
        (["--save", "no/such/folder/a"], "folder does not exist"),
    ],
)
def test_bad_commands_are_one_line_and_come_before_loading(capsys, tmp_path, args, message):
    code, out, err = run(capsys, "heads", *args, "--model", tmp_path / "missing")
    assert (code, out, err.count("\n")) == (2, "", 1) and message in err


def test_random_heads_leave_out_heads_given_by_name(scores):
    assert scores.random(14, exclude=["1.2", "a3.h0"]) == scores.random(14, exclude=[(1, 2), (3, 0)])
