"""Flows side by side, against the flows' own numbers and a plain jackknife."""

from dataclasses import replace

import numpy as np
import pytest
from explained import assert_explained
from pictures import assert_legible
from plain_intervals import jackknife_interval

import mindcraft_tl as mc

TEXTS = [f"{name} cat is on" for name in ("A", "My", "No", "One")]
SILENCE = ("blocks.0.attn.hook_z", lambda z, hook: z * 0)


@pytest.fixture(scope="module")
def llama(tiny_folder):
    return mc.load(tiny_folder("llama"))


def flow_of(model, texts=TEXTS, **options):
    return mc.concept_flow(model, texts, [text.replace("cat", "dog") for text in texts], **options)


@pytest.fixture(scope="module")
def flows(llama):
    return {"whole": flow_of(llama, components=True), "silenced": flow_of(llama, components=True, fwd_hooks=[SILENCE])}


def test_differences_are_those_of_the_flows_with_paired_intervals(flows):
    result, (a, b) = mc.compare(flows), flows.values()
    story = result.differences().set_index("quantity")
    assert story.in_a.tolist() == pytest.approx([a.effect, a.leaves, a.arrives])
    assert story.difference.tolist() == pytest.approx([b.effect - a.effect, b.leaves - a.leaves, b.arrives - a.arrives])
    (a_low, a_high), (b_low, b_high) = a.interval("arrives"), b.interval("arrives")
    assert np.isnan(story.low.effect) and (story.low.arrives, story.high.arrives) == (b_low - a_high, b_high - a_low)

    cells = result.to_frame().query("condition == 'silenced'")
    np.testing.assert_allclose(cells.difference, (b.shares - a.shares).flatten(), atol=1e-6)
    rows = np.transpose([column for each in (a, b) for column in (each.each["effects"], each.each["shares"][:, -1, 1])])

    def change(some):
        return np.average(some[:, 3], weights=some[:, 2]) - np.average(some[:, 1], weights=some[:, 0])

    (cell,) = cells[(cells.row == cells.row.max()) & (cells.layer == 1)].itertuples()
    assert (cell.low, cell.high) == pytest.approx(jackknife_interval(change, rows, np.hypot(*rows.T[::2])), abs=1e-4)

    parts = result.component_differences()
    assert parts.set_index("component").difference["0.1"] == pytest.approx(-float(a.heads[0, 1]), abs=1e-4)
    assert parts.component[0] in result.summary() and "95 % interval" in result.summary()
    assert_explained(result, parts)


def test_effects_on_answers_have_a_paired_interval(llama):
    a, b = (flow_of(llama, answers=(" x", " y"), fwd_hooks=hooks) for hooks in ([], [SILENCE]))
    effect = mc.compare([a, b]).differences().iloc[0]
    before, after = (each.each["effects"].numpy() for each in (a, b))
    assert (effect.low, effect.high) == pytest.approx(
        jackknife_interval(np.mean, after - before, np.hypot(before, after))
    )


def test_one_scale_and_one_paragraph(flows):
    result = mc.compare(flows)
    figure = result.plot()
    assert_legible(figure)
    images = [image for axes in figure.axes for image in axes.images]
    assert [image.get_clim() for image in images] == [(-1, 1)] * 3
    np.testing.assert_allclose(images[2].get_array(), images[1].get_array() - images[0].get_array(), atol=1e-6)
    assert [bar.get_ylabel() for axes in figure.axes for bar in axes.child_axes] == ["share of the effect"]
    assert result.methods().count("We traced") == 1 and "For silenced: Our own hooks" in result.methods()


def test_another_family_and_one_pair(llama, gpt2):
    small, large = flow_of(llama, TEXTS[:1], prepend_bos=False), flow_of(gpt2, TEXTS[:1])
    result = mc.compare([small, large])
    story = result.differences().set_index("quantity")
    assert story.difference.arrives == pytest.approx(large.arrives / 11 - small.arrives / 3)
    assert story.low.isna().all() and result.to_frame().difference.isna().all() and "no interval" in str(result)
    assert "of the depth" in result.summary()
    assert_legible(result.plot())
    with pytest.raises(ValueError, match="components=True"):
        result.component_differences()


def test_a_flow_with_no_effect_has_no_layers_to_compare(llama):
    deaf = [(f"blocks.{layer}.attn.hook_z", SILENCE[1]) for layer in range(4)]
    result = mc.compare([flow_of(llama, TEXTS[:1]), flow_of(llama, TEXTS[:1], fwd_hooks=deaf)])
    assert result.differences().difference.isna().tolist() == [False, True, True]
    assert "nan" not in result.summary() and "later" not in result.summary()


def test_other_questions_are_refused(llama, flows):
    with pytest.raises(ValueError, match="flows of different prompts"):
        mc.compare({"a": flows["whole"], "b": flow_of(llama, TEXTS[::-1])})
    answered = {"a": flows["whole"], "b": flow_of(llama, answers=("c", mc.Foil("d")))}
    with pytest.raises(ValueError, match="other answers"):
        mc.compare(answered)
    assert "other answers" in mc.compare(answered, allow_different_prompts=True).summary()
    with pytest.raises(ValueError, match="built differently"):
        mc.compare([flows["silenced"], flow_of(llama, prepend_bos=False)])


def test_a_model_that_fails_the_task_is_named_and_bos_tells_two_flows_apart(llama):
    wrong = next(two for two in (("x", "y"), ("y", "x")) if not flow_of(llama, TEXTS[:1], answers=two).solved[0])
    result = mc.compare([flow_of(llama, TEXTS[:1], answers=wrong, prepend_bos=bos) for bos in (True, False)])
    assert list(result.results) == ["BOS", "no BOS"]
    for said in (result.summary(), " ".join(result.notes)):
        assert "The model of 'BOS' does not prefer the answers given." in said


def test_heads_of_an_older_file_are_not_set_against_heads_patched_at_the_swap(flows):
    new = flows["whole"]
    each = new.each | {"heads": new.each["heads"] / 2, "shares": new.each["shares"] + 1e-6}
    result = mc.compare({"old": mc.ConceptFlow(replace(new.record, components_at_swap=False), each), "new": new})
    assert "heads" not in result.summary() and "changes most" not in result.summary()
    with pytest.raises(ValueError, match="Run a flow again"):
        result.component_differences()
