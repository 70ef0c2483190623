"""A series: its order, its memory, its tokens, its folder and its figure. The known answer is the training tutorial."""

import json
import shutil
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import plain
import pytest
import tiny
import torch
from explained import assert_explained
from matplotlib import rc_context
from pictures import assert_legible
from planted_words import planted
from transformers import AutoConfig, AutoModelForCausalLM

import mindcraft_tl as mc
from mindcraft_tl.base.progress import reporting
from mindcraft_tl.checkpoints.figure import Panel, draw_series
from mindcraft_tl.checkpoints.files import Point, StepOrigin
from mindcraft_tl.checkpoints.steps import in_order
from mindcraft_tl.show.figure import Sheet
from tests.studies.test_runs import contents

TEXT, PAIRS = "a red cat sat", "red/old cat/dog"


def a_tree(model):
    return mc.concept_tree(model, TEXT, PAIRS, "raw")


@pytest.fixture(scope="module", autouse=True)
def quick_collection():
    """A full collection takes a second late in a session, and what was there before is none of the series'."""
    import gc

    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def run(tiny_folder, tmp_path_factory):
    """Step 500 has step 20's weights and no tokenizer, and step 1000 has another BOS token."""
    folder, hf = tmp_path_factory.mktemp("run2"), tiny.plain_model(tiny_folder("llama"))
    for step, tokenizer in ((20, tiny.tokenizer()), (500, None), (1000, tiny.tokenizer(bos="</s>"))):
        if step == 1000:
            hf.model.layers[1].self_attn.v_proj.weight.data.neg_()
        hf.save_pretrained(folder / f"checkpoint-{step}")
        if tokenizer:
            tokenizer.save_pretrained(folder / f"checkpoint-{step}")
    return folder


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        (["a/pythia-160m@step1000", ("a/pythia-160m", "step0"), "a/pythia-160m@step512"], [0, 512, 1000]),
        (["a/olmo-2@stage1-step10000-tokens42B", "a/olmo-2@stage1-step900-tokens4B"], [900, 10_000]),
        (["/run3/step-1.5k", "/run3/step-1_000", "/run3/step-2M"], [1000, 1500, 2_000_000]),
        (["/x/v2/10/hf", "/x/v2/9/hf"], [9, 10]),
        (["/x/gpt2-epoch2-step30", "/x/gpt2-epoch1-step15"], [15, 30]),
        (["/x/gpt2-00200"], [200]),
        (["/x/epoch-10", "/x/epoch-9"], [9, 10]),
        (["a/pythia-160m@step1000"], [1000]),
    ],
)
def test_the_step_is_the_number_in_the_name(names, steps):
    assert [each.step for each in in_order(names)] == steps


@pytest.mark.parametrize(
    ("checkpoints", "options", "message"),
    [
        (["/x/step-5", "/x/final"], {}, "Pass steps="),
        (["a/olmo@stage1-step900", "a/olmo@stage2-step50"], {}, "Pass steps="),
        (["a/olmo@stage1-step900", "a/olmo@stage2-step1000"], {}, "Pass steps="),
        (["/x/pretrain/step-900", "/x/tune/step-50"], {}, "Pass steps="),
        (["/x/epoch1-step900", "/x/epoch2-step50"], {}, "Pass steps="),
        (["a/pythia-160m", "a/pythia-160m@step512"], {}, "Pass steps="),
        (["a/pythia-70m", "a/pythia-160m"], {}, "Pass steps="),
        (["a/smol-135M", "a/smol-360M"], {}, "Pass steps="),
        (["a/pythia-160m"], {}, "Pass steps="),
        ({"/x/a", "/x/b"}, {"steps": [1, 2]}, "a list of the checkpoints"),
        (["/x/step-1000", "/x/step-500"], {"steps": [500, 1000]}, "another order"),
        (["/x/step-5", "/y/step-5"], {"steps": [5, 5]}, "both have the step 5"),
        (["/x/a", "/x/b"], {"steps": [1]}, "1 step for 2 checkpoints"),
        (["/x/y/step-5"], {}, "no folder '/x/y/step-5'"),
        ([], {}, "no checkpoints"),
        ("/x/run", {}, "no folder with checkpoints"),
        ([torch.nn.Linear(1, 1)], {}, "loads each model itself"),
        (["/x/step-5"], {"folder": "out"}, "takes no 'folder'. It takes out"),
    ],
)
def test_bad_input(checkpoints, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mc.series(checkpoints, a_tree, **options)


def test_steps_go_with_the_order_of_a_folders_numbers_or_of_a_list(run):
    assert [(each.label, each.step) for each in in_order(run, [1, 2, 3])] == [
        ("checkpoint-20", 1),
        ("checkpoint-500", 2),
        ("checkpoint-1000", 3),
    ]
    with pytest.raises(ValueError, match="must rise"):
        in_order(run, [3, 1, 2])
    stages = in_order(["a/olmo@stage2-step50", "a/olmo@stage1-step900"], [950, 900])
    assert [each.revision for each in stages] == ["stage1-step900", "stage2-step50"]


@pytest.mark.model
def test_in_order_one_at_a_time_and_with_the_same_tokens(run):
    weights, heard = [], []

    def measure(model):
        assert not any(each() is not None for each in weights)
        weights.append(weakref.ref(next(model.parameters())))
        return a_tree(model)

    with reporting(lambda what, share: heard.append(what)):
        series = mc.series(sorted(run.iterdir()), measure, device="cpu")
    assert (series.steps, series.same_weights) == ([20, 500, 1000], [[20, 500]]) and "Checkpoints" in heard
    assert "Steps 20 and 500 have the same weights." in series.summary() and str(run) not in repr(series)
    for step, tree in zip(series.steps, series.results, strict=True):
        hf = tiny.plain_model(run / f"checkpoint-{step}")
        a, b = (plain.values(hf, [0, *tiny.tokenizer().encode(text)]) for text in (TEXT, "a old cat sat"))
        assert tree.scores[0].tolist() == pytest.approx(list(map(float, plain.raw_scores(a, b))), abs=1e-4)
    sizes = series.to_frame().query("pair == 'red/old'")["size"]
    assert list(sizes) == pytest.approx([1 - float(tree.scores[0].min()) for tree in series.results], abs=1e-5)
    assert_explained(series)


def test_another_vocabulary_or_question_is_refused(run, tiny_folder, tmp_path):
    other = shutil.copytree(run / "checkpoint-20", tmp_path / "checkpoint-30")
    saved = json.loads((other / "tokenizer.json").read_text())
    vocabulary = saved["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(saved))
    with pytest.raises(ValueError, match="'checkpoint-30' has another vocabulary"):
        mc.series([run / "checkpoint-20", other], a_tree)
    with pytest.raises(ValueError, match="Step 500 was asked another question.*prompts|tokens"):
        mc.series(run, lambda model, step: mc.concept_tree(model, TEXT, PAIRS, "raw", prepend_bos=step == 20))


def test_it_resumes_and_keeps_to_its_question(run, tmp_path):
    run, out, measured = shutil.copytree(run, tmp_path / "run"), tmp_path / "out", []

    def measure(model, step):
        measured.append(step)
        if measured == [20, 500]:
            raise KeyboardInterrupt
        return a_tree(model)

    with pytest.raises(KeyboardInterrupt):
        mc.series(run, measure, out)
    before = contents(out)
    with pytest.raises(ValueError, match="differ in their settings. Nothing was changed"):
        mc.series(run, lambda model: mc.concept_tree(model, TEXT, PAIRS, "raw", tau=0.5), out)
    assert contents(out) == before and mc.Series.load(out).steps == [20]
    series = mc.series(run, measure, out)
    assert measured == [20, 500, 500, 1000]
    pd.testing.assert_frame_equal(series.to_frame(), mc.Series.load(out).to_frame())

    with pytest.raises(ValueError, match="step 1,000 differs from the kept one in its pairs"):
        mc.series(run, lambda model: mc.concept_tree(model, TEXT, "red/ink", "raw"), out)
    shutil.copy(run / "checkpoint-1000/model.safetensors", run / "checkpoint-500")
    with pytest.raises(ValueError, match="kept step 500.*weights differ"):
        mc.series(run, a_tree, out)
    listed = sorted(run.iterdir())
    shutil.rmtree(run / "checkpoint-500")
    assert mc.series(listed, a_tree, out).steps == [20, 500, 1000]

    shutil.copy(out / "step-20.mctree", out / "step-1000.mctree")
    with pytest.raises(ValueError, match="step-1000.json' or its result is damaged"):
        mc.Series.load(out)


def test_code_is_checked_by_measuring_again(run, tmp_path):
    two = [run / "checkpoint-20", run / "checkpoint-1000"]

    def loss(text):
        return lambda model: {"loss": model(text, return_type="loss").detach()}

    first = mc.series(two[:1], loss(TEXT), tmp_path)
    with pytest.raises(ValueError, match="differs from the kept one in its numbers"):
        mc.series(two, loss("another text"), tmp_path)
    series = mc.series(two, loss(TEXT), tmp_path)
    assert list(series.plot().axes[0].lines[0].get_ydata()) == list(series.to_frame().loss)
    assert series.to_frame().loss[0] == first.to_frame().loss[0] != series.to_frame().loss[1]


@pytest.mark.parametrize(
    "kept",
    [
        str,
        lambda text: [text],
        lambda text: {"said": (text, 1.5), "n": 1},
        lambda text: pd.DataFrame({"said": [[text], None]}),
    ],
)
def test_text_is_checked_too(kept, run, tmp_path):
    two = [run / "checkpoint-20", run / "checkpoint-1000"]
    mc.series(two[:1], lambda model: kept("Paris"), tmp_path)
    with pytest.raises(ValueError, match="differs from the kept one in its values"):
        mc.series(two, lambda model: kept("Rome"), tmp_path)
    assert mc.series(two, lambda model: kept("Paris"), tmp_path).steps == [20, 1000]


def test_the_last_checkpoint_judges_the_kind_for_all(gpt2, tmp_path):
    config = AutoConfig.from_pretrained("openai-community/gpt2", n_layer=2, n_embd=24)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "untrained")
    verbs = ["eat", "speak", "arrive", "forget"]

    def measure(model):
        return mc.concept_hierarchy(model, words=verbs, layers=False)

    assert measure(mc.load(tmp_path / "untrained", tokenizer=gpt2.tokenizer)).kind == "noun"
    both = [tmp_path / "untrained", "openai-community/gpt2"]
    series = mc.series(both, measure, tmp_path / "out", steps=[0, 1])
    assert [each.kind for each in series.results] == ["verb", "verb"]
    alone = mc.series(both[:1], measure, tmp_path / "out", steps=[0], tokenizer=gpt2.tokenizer)
    assert alone.results[0].kind == "verb"


CALLS = {
    "hierarchy": lambda model: mc.concept_hierarchy(model, ["a {} sat", "the {} is"], ["cat", "dog", "oak", "elm"]),
    "flow": lambda model: mc.concept_flow(model, TEXT, "red/old"),
    "check": lambda model: mc.causal_check(model, a_tree(model)),
}


@pytest.mark.parametrize("call", CALLS)
def test_any_call_is_kept_and_drawn(call, run, tmp_path):
    series = mc.series([run / "checkpoint-20", run / "checkpoint-1000"], CALLS[call], tmp_path)
    opened = mc.Series.load(tmp_path)
    pd.testing.assert_frame_equal(opened.to_frame(), series.to_frame())
    pd.testing.assert_frame_equal(opened.results[0].to_frame(), series.results[0].to_frame())
    assert_explained(opened)
    drawn = opened.plot().axes[0].lines
    if call == "hierarchy":
        for line, split in zip(drawn, series.results[-1].splits, strict=True):
            sizes = [each.between(*split.sides).size for each in series.results]
            assert list(line.get_ydata()) == pytest.approx(sizes, rel=1e-4)
    assert len(drawn) == {"hierarchy": 3}.get(call, 2)


def series_of(hierarchies):
    origins = (
        StepOrigin(10 * at, str(at), "", replace(each.provenance, weights=str(at)), ())
        for at, each in enumerate(hierarchies)
    )
    return mc.Series(tuple(map(Point, origins, hierarchies)))


LONG_WORDS = [f"{word} number {number:02}" for word in ("hospital", "teacher") for number in range(8)]


def test_a_series_of_hierarchies_follows_size_and_depth():
    sizes = (0, 0, 0), (1, 0, 0), (1, 0.7, 0)
    series = series_of([planted(LONG_WORDS, sizes=each, starts=(0, 4, 4), noise=0.1) for each in sizes])
    assert list(series.learned.values()) == [10, 20, 20, *[None] * 12] and "12 never form" in series.summary()
    root = series.results[-1].splits[0]
    depths = series.to_frame().query("split == @root.name").depth
    assert depths.tolist() == [each.between(*root.sides).depth for each in series.results]
    assert_explained(series)
    for width in (6.4, 3.4):
        with rc_context({"figure.figsize": (width, 4.8)}):
            figure = series.plot()
        legend = [text for text in assert_legible(figure) if text.startswith(("hos", "tea"))]
        assert len(legend) == 7 and all(text.count(" | ") == 1 for text in legend)
    assert np.isnan(figure.axes[1].lines[-7].get_ydata()).tolist() == [True, False, False]


@pytest.mark.parametrize("seed", range(5))
def test_nothing_is_learned_from_noise(seed):
    series = series_of([planted(LONG_WORDS, sizes=(0, 0, 0), noise=noise, seed=seed) for noise in (0.1, 0.2, 0.4)])
    assert set(series.learned.values()) == {None} and "over half" not in series.summary()


def test_a_series_of_the_earlier_measure_opens_and_does_not_go_on(tiny_folder, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "files/series-v1-hierarchies", tmp_path / "series")
    series = mc.Series.load(folder)
    assert series.to_frame()["size"][:2].tolist() == pytest.approx([0.7818, 0.6822], abs=1e-4)
    assert any("An earlier release" in note for note in series.notes) and series.plot()
    old = series.results[0]
    with pytest.raises(ValueError, match="an earlier release's “read”"):
        mc.series(
            [tiny_folder("llama")],
            lambda model: mc.concept_hierarchy(model, old.contexts, old.words),
            folder,
            steps=[2],
        )


def test_doubling_steps_leave_the_figure_its_type_size():
    panel = Panel("loss", np.ones((1, 5)))
    figures = [draw_series(Sheet(), steps, [""], [panel], []) for steps in (range(5), [0, 1, 32, 1000, 143_000])]
    for figure in figures:
        figure.draw_without_rendering()
    linear, logarithmic = (figure.axes[0] for figure in figures)
    assert logarithmic.get_xscale() == "symlog" and logarithmic.xaxis.label.get_size() == linear.xaxis.label.get_size()


def test_version_1_opens_and_a_newer_one_does_not(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "files/series-v1", tmp_path / "series")
    series = mc.Series.load(folder)
    assert (series.steps, series.checkpoints) == ([0, 100], ["step-0", "step-100"])
    assert series.results[1].pairs == ["red/old", "cat/dog"]
    (folder / "_series.json").write_text('{"kind": "series", "version": 9}')
    with pytest.raises(ValueError, match="version 9, newer.*Upgrade"):
        mc.Series.load(folder)
    with pytest.raises(ValueError, match="holds other files"):
        mc.series([folder], a_tree, tmp_path, steps=[0])
