"""Trees of labels, against means of whole `transformers` passes."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from explained import assert_explained
from plain_cuts import cut_logits
from transformers import AutoModelForCausalLM

import mindcraft_tl as mc
from mindcraft_tl.cli.main import main
from mindcraft_tl.hierarchy import centres
from mindcraft_tl.hierarchy.centres import TextSets, replicates
from mindcraft_tl.hierarchy.contexts import CONTEXTS
from mindcraft_tl.hierarchy.examples import read_examples
from mindcraft_tl.hierarchy.structure import Spread, judge_labels

TEMPLATES = ["a:{}:so", "b:{}:and"]
EXAMPLES = {
    "cats": ["cat", "cat cat", "a cat"],
    "digits": ["12", "345", "6 7", "890"],
    "dogs": ["dog", "big dog"],
    "signs": ["#!", "?%", "&&&"],
}


@pytest.fixture(scope="module")
def llama(tiny_folder):
    return mc.load(tiny_folder("llama"), device="cpu")


@pytest.fixture(scope="module")
def labelled(llama):
    return mc.concept_hierarchy(llama, TEMPLATES, examples=EXAMPLES)


def plain_outputs(folder, model, template, text):
    """`[layer, vocabulary]`: the logits after the text, cut at each layer. The tiny tokenizer has a token a byte."""
    hf = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    before, after = template.split("{}")
    tokens = model.to_tokens(before + text + after)[0].tolist()
    hidden = range(len(tokens) - len(after) - len(text), len(tokens) - len(after))
    return torch.stack([cut_logits(hf, tokens, hidden, range(layer + 1, 4))[-1] for layer in range(4)])


@pytest.fixture(scope="module")
def plain(tiny_folder, llama):
    """By template and label, `[text, layer, vocabulary]`."""
    return {
        (template, label): torch.stack([plain_outputs(tiny_folder("llama"), llama, template, text) for text in texts])
        for template in TEMPLATES
        for label, texts in EXAMPLES.items()
    }


def plain_effect(plain, a, b):
    """`[layer]`, between two lists of labels that each count once."""
    effects = []
    for template in TEMPLATES:
        p, q = (np.mean([plain[template, label][:, -1].softmax(-1).mean(0) for label in side], 0) for side in (a, b))
        x, y = (np.mean([plain[template, label].mean(0) for label in side], 0) for side in (a, b))
        effects.append((y - x) @ (q - p))
    return np.mean(effects, 0)


def test_distances_and_splits_are_those_of_the_sets_means(labelled, plain):
    assert labelled.words == tuple(EXAMPLES) and labelled.examples["dogs"] == ("big dog", "dog")
    np.testing.assert_allclose(labelled.distances[:, 0, 1], plain_effect(plain, ["cats"], ["digits"]), 1e-3, 1e-6)
    for split in (*labelled.splits, labelled.between(["cats", "signs"], ["dogs", "digits"])):
        effect = plain_effect(plain, *split.sides)
        np.testing.assert_allclose(split.curve, effect, 1e-3, 1e-6)
        assert split.depth == pytest.approx((1 - effect / effect[-1]).sum(), abs=1e-2)


@pytest.mark.model
def test_batches_hooks_and_the_order_of_texts_change_nothing(model, monkeypatch):
    whole = mc.concept_hierarchy(model, TEMPLATES, examples=EXAMPLES)
    backwards = {label: texts[::-1] for label, texts in reversed(EXAMPLES.items())}
    hooked = mc.concept_hierarchy(model, TEMPLATES, examples=backwards, fwd_hooks=[("hook_embed", lambda x, hook: x)])
    shape = mc.concept_hierarchy(model, TEMPLATES, examples=EXAMPLES, layers=False)
    monkeypatch.setattr(centres, "NUMBERS_AT_ONCE", 1)
    many = EXAMPLES | {"more": [f"x{number}" for number in range(20)]}
    batched = mc.concept_hierarchy(model, TEMPLATES, examples=many)
    np.testing.assert_allclose(hooked.measurement.each, whole.measurement.each, 1e-3, 1e-5)
    np.testing.assert_allclose(shape.measurement.gaps, whole.measurement.gaps, 1e-3, 1e-5)
    among, alone = batched.between("cats", "signs"), whole.between("cats", "signs")
    assert among.depth == pytest.approx(alone.depth, abs=1e-3) and among.sizes == pytest.approx(alone.sizes, abs=1e-5)


def test_replicates_keep_the_mean_and_have_the_variance_of_the_texts():
    random, means, errors = np.random.default_rng(0), [], []
    for run in range(400):
        values = random.normal(size=13)
        sets = TextSets.of({str(run): ["a text"] * 13}, n_folds=5)
        varied = replicates(np.tile(sets.shares.numpy() @ values, (5, 1)))
        assert varied.mean() == pytest.approx(values.mean())
        means.append(values.mean())
        errors.append(varied.var(ddof=1) / 5)
    assert np.mean(errors) == pytest.approx(1 / 13, rel=0.15)


def test_a_fold_changes_a_distance_as_weighing_its_texts_more_would(llama, plain):
    hierarchy = mc.concept_hierarchy(llama, TEMPLATES[0], examples=EXAMPLES)
    sets = TextSets.of(hierarchy.examples, n_folds=10)

    def distance(shares):
        means = []
        for number, label in enumerate(["cats", "digits"]):
            order = np.argsort(EXAMPLES[label])
            logits, own = plain[TEMPLATES[0], label][order, -1], shares[sets.owners == number]
            means.append((own @ logits.softmax(-1), own @ logits))
        return float((means[1][0] - means[0][0]) @ (means[1][1] - means[0][1]))

    exact = distance(sets.shares[0])
    slopes = [(distance(sets.shares[0] + 1e-6 * change) - exact) / 1e-6 for change in sets.shares[1:]]
    np.testing.assert_allclose(hierarchy.between("cats", "digits").sizes, exact + np.array(slopes), 1e-2, 1e-4)
    assert hierarchy.splits[0].support is not None and "vary the texts" in " ".join(hierarchy.notes)


def test_a_label_of_few_texts_gives_no_intervals(llama, tmp_path):
    examples = {"digits": list("12345"), "letters": list("abcde"), "signs": list("#!?%")}
    mc.concept_hierarchy(llama, TEMPLATES, examples=examples).save(tmp_path / "a.mchier")
    hierarchy = mc.ConceptHierarchy.load(tmp_path / "a.mchier")
    few, enough = hierarchy.between("digits", "signs"), hierarchy.between("digits", "letters")
    assert few.depth is not None and few.depth_interval is None and enough.depth_interval is not None


def test_labels_dealt_at_random_have_no_structure(llama):
    random = np.random.default_rng(0)
    letters = ["".join(random.choice(list("abcdefgh"), 4)) for _ in range(300)]
    for texts in np.reshape(list(dict.fromkeys(letters))[:240], (4, 6, 10)).tolist():
        hierarchy = mc.concept_hierarchy(llama, TEMPLATES, examples=dict(enumerate(texts)), layers=False)
        assert hierarchy.structure.found is False and hierarchy.structure.familiarity == pytest.approx(1, abs=0.45)


def test_a_tree_of_labels_has_all_that_a_tree_of_words_has(labelled, llama, tmp_path):
    labelled.save(tmp_path / "labels.mchier")
    opened = mc.ConceptHierarchy.load(tmp_path / "labels.mchier")
    assert opened.to_dict() == labelled.to_dict() and json.dumps(opened.to_dict(), allow_nan=False)
    assert "4 labels of 12 texts in 2 contexts" in opened.settings and "each of their 12 texts" in opened.methods()
    assert opened.readers(llama, layers=[1]).shares.isfinite().all() and opened.explore() and opened.plot()
    assert mc.compare({"a": opened, "b": labelled}).to_frame()["shared"].all()
    opened.report(tmp_path / "labels.html")
    assert "parts 4 labels" in (tmp_path / "labels.html").read_text()
    assert_explained(opened)
    other = mc.concept_hierarchy(llama, TEMPLATES, examples=EXAMPLES | {"dogs": ["pup", "hound"]})
    with pytest.raises(ValueError, match="differ in their examples"):
        mc.compare({"a": opened, "b": other})
    with pytest.raises(ValueError, match="made with hooks|does not reproduce"):
        opened.place(llama, "cat", fwd_hooks=[("blocks.1.hook_resid_pre", lambda x, hook: x.roll(1, -1))])


def test_a_text_is_placed_by_its_effect_against_each_label(labelled, llama, plain, tiny_folder, tmp_path):
    labelled.save(tmp_path / "labels.mchier")
    new = {(each, "new"): plain_outputs(tiny_folder("llama"), llama, each, "42")[None] for each in TEMPLATES}
    distances = {label: plain_effect(plain | new, ["new"], [label])[-1] for label in EXAMPLES}
    for hierarchy in (labelled, mc.ConceptHierarchy.load(tmp_path / "labels.mchier")):
        (row,) = hierarchy.place(llama, "42").to_frame().itertuples()
        assert row.nearest == row.category == min(distances, key=distances.get)
        assert row.distance == pytest.approx(min(distances.values()), rel=1e-3)


ROWS = [{"text": text, "label": label} for label, texts in EXAMPLES.items() for text in texts]

LEVELS = {"label": ["area", "label"]}


def test_every_form_reads_alike(tmp_path):
    frame = pd.DataFrame(ROWS)
    frame.to_csv(tmp_path / "plain.csv")
    frame.to_excel(tmp_path / "book.xlsx", index=False)
    frame.to_json(tmp_path / "lines.jsonl", orient="records", lines=True)
    (tmp_path / "dict.json").write_text(json.dumps(EXAMPLES))
    lines = [f"{row['label']};{row['text']}" for row in ROWS]
    (tmp_path / "saved.csv").write_text("\r\n".join(["\ufeffMy texts", "", "LABEL;Text", *lines, ";"]))
    expected = read_examples(EXAMPLES).examples
    for source in (ROWS, frame, frame.to_dict("list"), *tmp_path.iterdir()):
        assert read_examples(source).examples == expected, source
    renamed = frame.set_axis(["Question", "Topic"], axis=1).assign(Area=frame["label"].str[0])
    levelled = read_examples(renamed, columns={"text": "question", "label": ["area", "topic"]})
    assert levelled.examples == expected and levelled.categories["dogs"] == ("d",)
    assert read_examples({"pets": {"cats": ["a", "b"], "dogs": ["c", "d"]}}).categories["cats"] == ("pets",)


def test_a_heading_is_a_text_and_repeats_count_once(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n# Title,0\nb,0\nb,0\nboth,0\nboth,1\nc,1\nTotal,1\n")
    read = read_examples(tmp_path / "a.csv")
    assert read.examples == {"0": ("# Title", "b"), "1": ("Total", "c")}
    assert read.notes[1:] == ("Left out for having several labels: 1 text.", "Repeated, and counted once: 1 text.")


def test_other_columns_are_ignored_and_all_tidying_is_noted():
    rows = [row | {"group": number % 2, "category": "all"} for number, row in enumerate(ROWS)]
    read = read_examples([*rows, {"text": None, "label": "cats"}, {"text": "Tom", "label": "Cats"}])
    assert read.words == tuple(EXAMPLES) and not read.categories and "Tom" in read.examples["cats"]
    assert read.notes[1:] == (
        "Left out for being blank: 1 text.",
        "Labels that differ only in letter case were joined: 'Cats' and 'cats'.",
    )


def test_a_broken_line_of_json_is_named(tmp_path):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(ROWS[0])}\n\n{{oops\n")
    with pytest.raises(ValueError, match="Line 3 is not JSON"):
        read_examples(tmp_path / "a.jsonl")


def test_support_from_few_contexts_has_a_warning(labelled, llama):
    for result in (labelled, labelled.place(llama, "42")):
        assert "With only 2 contexts, support may be too high." in result.notes
    assert "too high" not in repr(mc.concept_hierarchy(llama, TEMPLATES[0], examples=EXAMPLES))  # it has ten folds


@pytest.mark.parametrize(("spread", "found"), [(Spread(1, 1), True), (Spread(0.1, 1), False), (Spread(1, 0.5), False)])
def test_a_verdict_on_labels_claims_nothing_of_contexts_or_words(spread, found):
    structure = judge_labels(spread, np.full(4, 3.0), list(EXAMPLES))
    assert structure.found is found and "labels" in structure.reason and "contexts" not in structure.reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"examples": ["a", "b"]}, "need labels"),
        ({"examples": {"a": "one text", "b": "another"}}, "Make it a list"),
        ({"examples": {"a": ["x", "y"], "b": ["z"]}}, "at least two texts.*'b'"),
        ({"examples": {"a": ["x", "y"]}}, "from 2 to 200 labels"),
        ({"examples": {"a": ["x", 3], "b": ["y", "z"]}}, "is a string"),
        ({"examples": [*ROWS, {"text": "lost", "label": None}]}, "'lost' has no label"),
        ({"examples": EXAMPLES | {float("nan"): ["x", "y"]}}, "nan is no label"),
        ({"examples": {"all": EXAMPLES | {"birds": []}}}, "'birds' has no texts"),
        ({"examples": EXAMPLES | {"text": ["x", "y"]}}, "If 'text' is one of your labels"),
        ({"examples": [{"text": "x", "area": "a", "label": None}], "columns": LEVELS}, "'x' has no label"),
        ({"examples": [{"sentence": "x", "label": "a"}]}, "no column `text` among `sentence`"),
        ({"examples": ROWS, "columns": {"word": "text"}}, "'text' and 'label'"),
        ({"examples": EXAMPLES, "words": ["a", "b"]}, "not both"),
        ({"examples": EXAMPLES, "method": "paper"}, "Examples take 'read'"),
    ],
)
def test_bad_examples(llama, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mc.concept_hierarchy(llama, TEMPLATES, **options)


def test_the_command_takes_examples(tiny_folder, tmp_path, capsys):
    pd.DataFrame(ROWS).set_axis(["q", "topic"], axis=1).to_csv(tmp_path / "a.csv", index=False)
    options = ["--examples", "--word-column", "q", "--category-column", "topic", "--no-layers", "--json"]
    with pytest.raises(SystemExit, match="0"):
        main(["hierarchy", str(tmp_path / "a.csv"), "--model", str(tiny_folder("llama")), *options])
    printed = json.loads(capsys.readouterr().out)
    assert (printed["words"], printed["kind"]) == (list(EXAMPLES), "text")


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        (["Emily", "Lakisha", "Mark", "Jamal"], "name"),
        (["January", "March", "May", "June", "July"], "name"),
        (["It rains today.", "Dogs bark.", "今日は雨が降っています。", "ok"], "text"),
        (["cat", "dog", "oak", "elm", "Paris"], "noun"),
    ],
)
def test_names_and_texts_get_their_own_contexts(llama, words, kind):
    hierarchy = mc.concept_hierarchy(llama, words=words, layers=False)
    assert (hierarchy.kind, hierarchy.contexts) == (kind, CONTEXTS[kind])
    assert ("may not suit a name or a text: 'Paris'" in repr(hierarchy)) == (kind == "noun")


@pytest.mark.parametrize(
    "words", [["Cat", "Dog", "Oak"], ["cat", "dog", "Emily", "Jamal"], ["cat", "dog", "It rains now."]]
)
def test_an_unclear_kind_is_asked_for(llama, words):
    with pytest.raises(ValueError, match="kind of these words is unclear.*kind='noun'"):
        mc.concept_hierarchy(llama, words=words)
    assert mc.concept_hierarchy(llama, words=words, kind="name", layers=False).kind == "name"


def test_distinct_labels_with_no_groups_can_still_be_placed(labelled, llama, monkeypatch):
    flat = replace(labelled, structure=replace(labelled.structure, found=False, familiarity=3.0))
    assert "can still be placed" in flat.summary() and "no structure" not in flat.place(llama, "42").summary()
    assert flat.place(llama, "42").plot(rows=2)
    monkeypatch.setattr(centres, "MOST_NUMBERS", 3 * 3 * llama.cfg.d_model)
    with pytest.raises(ValueError, match="room for the means of 3 words or labels, not 4"):
        mc.concept_hierarchy(llama, TEMPLATES, examples=EXAMPLES)
