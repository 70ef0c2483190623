"""Hierarchies of tiny models, against plain `transformers` and against trees of one pair."""

import json
import os
import subprocess
import sys
from itertools import combinations

import numpy as np
import pytest
import tiny
import torch
from explained import assert_explained
from plain_cuts import cut_logits
from plain_intervals import ratio_interval
from planted_words import FRAMES, TAXONOMY, reading_model
from scipy.cluster.hierarchy import linkage

import mindcraft_tl as mc
from mindcraft_tl.base.progress import reporting
from mindcraft_tl.cli.main import main
from mindcraft_tl.hierarchy import branching, centres, measure
from mindcraft_tl.hierarchy.contexts import CONTEXTS, guess_kind
from mindcraft_tl.model.setup import Setup

TEMPLATE = "She saw a {} and then she"
WORDS = ["cat", "cot", "cut", "dog", "dig", "tax", "big tax", "cab", "bat", "$1"]
SHORT = ["a {} is", "my {}, so", "{} or {} is"]


@pytest.fixture(scope="module")
def llama(tiny_folder):
    return mc.load(tiny_folder("llama"), device="cpu")


@pytest.fixture(scope="module")
def measured(llama):
    return mc.concept_hierarchy(llama, SHORT, WORDS)


def rank(layer):
    return 4 if layer is None else layer


def nodes(cluster):
    return [cluster, *(node for child in cluster.children for node in nodes(child))]


def plain_logits(hf, template, word):
    """[layer, vocabulary]. The tokenizer has a token for each byte, and a word is hidden with the space before it."""
    text, hidden = "", []
    for before in template.split("{}")[:-1]:
        text += before
        hidden += range(1 + len(text) - text.endswith(" "), 1 + len(text) + len(word))
        text += word
    tokens = [0, *tiny.tokenizer().encode(template.replace("{}", word), add_special_tokens=False)]
    return torch.stack([cut_logits(hf, tokens, hidden, range(layer + 1, 4))[-1] for layer in range(4)])


class Plain:
    """The definitions, from one whole pass for each prompt and cut."""

    def __init__(self, hf, templates, words):
        self.logits = {
            word: torch.stack([plain_logits(hf, template, word) for template in templates]) for word in words
        }

    def chances(self, side):
        return torch.stack([self.logits[word][:, -1].softmax(-1) for word in side]).mean(0)

    def effects(self, a, b):
        """[context, layer]"""
        ours, theirs = (torch.stack([self.logits[word] for word in side]).mean(0) for side in (a, b))
        return torch.einsum("cv,clv->cl", self.chances(b) - self.chances(a), theirs - ours).numpy()

    def divergence(self, a, b):
        p, q = (self.logits[word][:, -1].softmax(-1) for word in (a, b))
        return float((p * (p / q).log() + q * (q / p).log()).sum(-1).mean())

    def check(self, parting, level=0.5):
        effects = self.effects(*parting.sides)
        shares = effects.sum(0) / effects[:, -1].sum()
        np.testing.assert_allclose(parting.curve, effects.mean(0), rtol=1e-3, atol=1e-5)
        np.testing.assert_allclose(parting.shares, shares, atol=1e-3)
        assert parting.size == pytest.approx(effects[:, -1].mean(), rel=1e-3)
        assert parting.layer == np.argmax(shares > level)
        assert parting.span == (np.argmax(shares > 0.25), np.argmax(shares > 0.75))
        assert parting.depth == pytest.approx((1 - shares).sum(), abs=2e-3)

        low, high = np.transpose([ratio_interval(at_layer, effects[:, -1]) for at_layer in effects.T])
        np.testing.assert_allclose(parting.shares_interval, [low, high], atol=2e-2)
        depths = ratio_interval((effects[:, -1:] - effects).sum(1), effects[:, -1])
        assert parting.depth_interval == pytest.approx(depths, abs=0.04)
        assert parting.interval == (np.argmax(high > level), np.argmax(low > level))
        assert parting.span_interval[1] == (np.argmax(high > 0.75), np.argmax(low > 0.75))


@pytest.fixture(scope="module")
def plain(tiny_folder):
    return Plain(tiny.plain_model(tiny_folder("llama")), SHORT, WORDS)


def assert_exact(hierarchy, plain):
    pairs = list(combinations(hierarchy.words, 2))
    for a, b in pairs:
        distances = hierarchy.distances[:, hierarchy.words.index(a), hierarchy.words.index(b)]
        np.testing.assert_allclose(distances, plain.effects([a], [b]).mean(0), rtol=1e-3, atol=1e-5)
    expected = linkage(np.sqrt([plain.divergence(a, b) for a, b in pairs]), "ward")
    np.testing.assert_allclose(hierarchy.to_linkage(), expected, rtol=1e-3)
    for split in hierarchy.splits:
        plain.check(split)


def test_every_number_is_that_of_whole_passes(measured, plain):
    assert_exact(measured, plain)
    plain.check(measured.between(["cat", "tax", "$1"], ["dog", "big tax"]))
    plain.check(measured.rescore(tau=0.1).splits[0], level=0.9)
    for a, b in combinations(WORDS, 2):
        (effects,) = plain.effects([a], [b]).mean(0, keepdims=True)
        assert measured.branch_layers[a, b] == np.argmax(effects > effects[-1] / 2)
    for split in measured.splits:
        assert {measured.split_layers[a, b] for a in split.sides[0] for b in split.sides[1]} == {split.layer}


@pytest.mark.model
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_on_both_classes(load_tiny, tiny_folder, name):
    words = ["ox", "cat", "big tax"]
    hierarchy = mc.concept_hierarchy(load_tiny(name), SHORT, words)
    assert_exact(hierarchy, Plain(tiny.plain_model(tiny_folder(name)), SHORT, words))


@pytest.mark.parametrize("name", ["gemma2", "gptj"])  # one caps its logits, and the other is not packed
def test_on_other_families(tiny_folder, name):
    words = ["ox", "cat", "big tax"]
    hierarchy = mc.concept_hierarchy(mc.load(tiny_folder(name), device="cpu"), SHORT, words)
    assert_exact(hierarchy, Plain(tiny.plain_model(tiny_folder(name)), SHORT, words))


@pytest.mark.model
def test_a_hook_for_one_prompt(model, tiny_folder):
    def edit(output):
        output[0, 1] = 0
        output[0, -1] += output[0].mean(0)

    hf, words = tiny.plain_model(tiny_folder("llama")), ["ox", "cat", "cot", "big tax"]
    hf.model.layers[1].mlp.register_forward_hook(lambda module, args, output: edit(output))
    hooks = [("blocks.1.hook_mlp_out", lambda output, hook: edit(output))]
    assert_exact(mc.concept_hierarchy(model, SHORT, words, fwd_hooks=hooks), Plain(hf, SHORT, words))


def test_a_long_list_is_measured_in_parts_to_the_same_numbers(llama, measured, plain, monkeypatch):
    for name, value in {"KEPT": 100, "HELD": 1_500, "PROMPTS_AT_ONCE": 5}.items():
        monkeypatch.setattr(measure, name, value)
    parts = mc.concept_hierarchy(llama, SHORT, WORDS)
    assert_exact(parts, plain)
    assert parts.between(*parts.splits[0].sides[::-1]).interval == measured.splits[0].interval
    sides = ["cat", "tax"], ["dog"]
    assert parts.between(*sides).depth == pytest.approx(measured.between(*sides).depth, abs=1e-4)
    assert parts.between(*sides).interval is None


def test_other_words_do_not_move_a_split(llama, measured):
    sides = ["cat", "dog"], ["tax", "$1"]
    alone, among = mc.concept_hierarchy(llama, SHORT, sum(sides, [])).between(*sides), measured.between(*sides)
    assert (alone.layer, alone.interval, alone.span) == (among.layer, among.interval, among.span)
    assert (alone.depth, alone.size) == pytest.approx((among.depth, among.size), abs=1e-4)


@pytest.mark.parametrize(("coarse", "fine", "verdict"), [(1, 6, "holds"), (6, 1, "reversed")])
def test_a_planted_order_comes_back(coarse, fine, verdict):
    model = reading_model(coarse, fine)
    hierarchy = mc.concept_hierarchy(model, FRAMES, TAXONOMY)
    assert [split.layer for split in hierarchy.splits[:3]] == [coarse, fine, fine]
    assert [split.depth for split in hierarchy.splits[:3]] == pytest.approx([coarse, fine, fine], abs=0.1)
    assert (hierarchy.agreement().value, hierarchy.coarse_before_fine().verdict) == (1, verdict)
    assert ("the reverse holds" in hierarchy.summary()) == (verdict == "reversed")
    assert hierarchy.root.children[0].layer == fine

    def erase_half(resid, hook):
        resid[..., 1] /= 2

    smaller = mc.concept_hierarchy(model, FRAMES, TAXONOMY, fwd_hooks=[("hook_embed", erase_half)])
    halved = smaller.between(*hierarchy.splits[0].sides)
    assert halved.size < 0.4 * hierarchy.splits[0].size and halved.layer == coarse


def test_words_that_the_model_cannot_tell_apart_have_no_layer():
    blind = [("hook_embed", lambda resid, hook: resid.index_fill(-1, torch.tensor(4), 0))]
    hierarchy = mc.concept_hierarchy(reading_model(1, 6), FRAMES, TAXONOMY, fwd_hooks=blind)
    assert [split.layer for split in hierarchy.splits] == [1, 6, 6, *[None] * (len(TAXONOMY) - 4)]
    assert hierarchy.between(["ax1", "bx2"], ["ax3", "bx1"]).depth is hierarchy.branch_layers["ax1", "ax2"] is None
    assert hierarchy.root.children[0].children[0].words == tuple(TAXONOMY)[:5] and "(inseparable)" in str(hierarchy)
    assert hierarchy.coarse_before_fine().holds and hierarchy.plot() and hierarchy.explore()
    assert_explained(hierarchy)


def test_the_shape_alone(llama, measured, tmp_path):
    shape = mc.concept_hierarchy(llama, SHORT, WORDS, layers=False)
    np.testing.assert_allclose(shape.to_linkage(), measured.to_linkage(), rtol=1e-4)
    assert [split.support for split in shape.splits] == [split.support for split in measured.splits]
    torch.testing.assert_close(shape.distances[-1], measured.distances[-1], rtol=1e-3, atol=1e-5)
    assert shape.between("cat", ["dog", "tax"]).size == pytest.approx(
        measured.between("cat", ["dog", "tax"]).size, 1e-3
    )
    assert {(split.layer, split.depth, split.shares) for split in shape.splits} == {(None, None, None)}
    assert shape.distances[:-1].isnan().all() and set(shape.branch_layers.values()) == {None}
    with pytest.raises(ValueError, match="Depths were not measured"):
        shape.coarse_before_fine({"cat": "a", "dog": "a", "tax": "b"})
    shape.save(tmp_path / "shape.mchier")
    assert mc.ConceptHierarchy.load(tmp_path / "shape.mchier").to_dict() == shape.to_dict()
    shape.report(tmp_path / "shape.html")
    assert "layer" not in shape.table() and "cutting" not in shape.methods() and shape.explore()
    assert mc.concept_hierarchy(llama, "I saw a {}", WORDS, layers=False).splits[0].size > 0
    assert_explained(shape)


@pytest.mark.skipif(tiny.HAS_HOOKED, reason="Qwen3.5 needs TransformerLens 4")
def test_a_hybrid_gets_its_shape_and_the_reason(tiny_folder):
    model, words = mc.load(tiny_folder("qwen3.5"), device="cpu"), ["ox", "cat", "cot"]
    hierarchy = mc.concept_hierarchy(model, "a {} is", words, prepend_bos=False)
    hf, tokens = tiny.plain_model(tiny_folder("qwen3.5")), tiny.tokenizer()(["a cat is", "a ox is"]).input_ids
    p, q = (cut_logits(hf, prompt, [], [])[-1].softmax(-1) for prompt in tokens)
    assert hierarchy.between("cat", "ox").size == pytest.approx(float((p - q) @ (p / q).log()), rel=1e-3)
    assert hierarchy.splits[0].layer is None and "another route than attention" in hierarchy.summary()
    with pytest.raises(ValueError, match="another route"):
        mc.concept_hierarchy(model, "a {} is", words, layers=True)


def test_a_splits_tokens_are_those_that_it_moves_most(llama, plain, monkeypatch):
    monkeypatch.setattr(centres, "LIKELY", 0)
    for split in mc.concept_hierarchy(llama, SHORT, ["cat", "cot", "dog", "big tax"]).splits:
        p, q = (plain.chances(side).mean(0) for side in split.sides)
        terms = (p - q) * ((p + 3e-4) / (q + 3e-4)).log().abs()
        expected = [[Setup(llama).label(int(token)) for token in signed.topk(3).indices] for signed in (terms, -terms)]
        assert [list(side[:3]) for side in split.tokens] == expected


@pytest.mark.model
@pytest.mark.parametrize(("method", "tau"), [("paper", 0.97), ("stable", 0.98)])
def test_with_a_score_clusters_hold_only_words_that_have_not_separated(model, method, tau):
    hierarchy = mc.concept_hierarchy(model, TEMPLATE, WORDS, method=method, tau=tau)
    for word in WORDS[::3]:
        others = [other for other in WORDS if other != word]
        tree = mc.concept_tree(model, TEMPLATE.format(word), [mc.Swap(word, o) for o in others], method=method, tau=tau)
        assert [hierarchy.branch_layers[word, other] for other in others] == list(tree.branch_layers.values())

    assert sorted(hierarchy.root.words) == sorted(WORDS) and len(set(hierarchy.split_layers.values())) > 2
    for node in nodes(hierarchy.root):
        inside = [rank(hierarchy.branch_layers[two]) for two in combinations(node.words, 2)]
        assert min(inside, default=4) == rank(node.layer)  # it splits when, and only when, its first two words part
        assert all(rank(child.layer) > rank(node.layer) for child in node.children)
        for a, b in combinations(node.children, 2):
            assert {hierarchy.split_layers[x, y] for x in a.words for y in b.words} == {node.layer}


def test_scores_are_pooled_by_their_mean_layer_and_take_a_new_tau(llama, tmp_path, monkeypatch):
    pooled = mc.concept_hierarchy(llama, SHORT, WORDS, "paper", k=5)
    singles = [mc.concept_hierarchy(llama, template, WORDS, "paper", k=5) for template in SHORT]
    torch.testing.assert_close(pooled.distances, sum(one.distances for one in singles) / 3)
    for two, layer in pooled.branch_layers.items():
        assert -0.5 <= np.mean([rank(one.branch_layers[two]) for one in singles]) - rank(layer) < 1
    pooled.save(tmp_path / "paper.mchier")
    rescored = mc.ConceptHierarchy.load(tmp_path / "paper.mchier").rescore(tau=0.5)
    assert rescored.table().equals(mc.concept_hierarchy(llama, SHORT, WORDS, "paper", k=5, tau=0.5).table())
    assert rescored.split_layers != pooled.split_layers == rescored.rescore(tau=None).split_layers

    sides = ["cat", "dog"], ["tax", "$1"]
    assert pooled.between(*sides).interval is None  # three contexts are too few
    more = mc.concept_hierarchy(llama, [*SHORT, "my {} is", "no {} can"], WORDS, "paper", k=5)
    for split in more.splits:
        assert rank(split.interval[0]) <= rank(split.layer) <= rank(split.interval[1])

    monkeypatch.setattr(branching, "KEPT", 100)
    large = mc.concept_hierarchy(llama, SHORT, WORDS, "paper", k=5)
    assert large.table().drop(columns="size").equals(pooled.table().drop(columns="size"))
    assert large.between(*sides).layer == pooled.between(*sides).layer


def test_the_order_of_the_words_changes_nothing(llama, measured):
    other = mc.concept_hierarchy(llama, [*SHORT, SHORT[0]], [*WORDS[::-1], " cat ", ""])
    assert other.table().equals(measured.table()) and other.root == measured.root
    assert "Repeated, and counted once: 'cat'." in other.notes


def test_a_random_model_has_no_structure_in_the_built_in_contexts(llama, tiny_folder):
    heard = []
    with reporting(lambda what, _: heard.append(what)):
        measured = mc.concept_hierarchy(llama, words={"pet": ["cat", "dog", "emu"], "tree": ["oak", "elm", "spruce"]})
    assert (measured.words, measured.contexts) == (("cat", "dog", "elm", "emu", "oak", "spruce"), CONTEXTS["noun"])
    assert "found no structure" in measured.summary() and all(split.weak for split in measured.splits)
    assert "Measuring contexts" in heard

    effects = Plain(tiny.plain_model(tiny_folder("llama")), measured.contexts, ["cat", "oak"]).effects(["cat"], ["oak"])
    parting = measured.between("cat", "oak")
    assert measured.cut_contexts == measured.contexts[:5] and parting.size == pytest.approx(
        effects[:, -1].mean(), rel=1e-3
    )
    np.testing.assert_allclose(parting.curve, effects[:5].mean(0), rtol=1e-3, atol=1e-5)


def test_the_model_tells_the_kind_of_the_words(gpt2):
    kinds = {"noun": "duck fly hammer rose", "verb": "swim argue bake buy", "adjective": "sour tiny angry warm"}
    assert [guess_kind(gpt2, words.split()) for words in kinds.values()] == list(kinds)


def test_an_idiom_is_named_as_the_cause_of_a_split(gpt2):
    contexts = ["The {} is a kind of", "She asked whether the {} had been", "There was something wrong with the {}'s"]
    hierarchy = mc.concept_hierarchy(gpt2, contexts, ["lion", "dog", "cow", "horse", "rabbit"], layers=False)
    assert (hierarchy.splits[0].sides[0], hierarchy.splits[0].driven_by) == (("lion",), 2)
    assert hierarchy.table()["caveat"][0] == "context 2"


def test_two_words_in_a_conversation(llama, tmp_path):
    chat = [{"role": "user", "content": "an {}?"}]
    measured = mc.concept_hierarchy(llama, chat, ["ox", "elk"])
    tree = mc.concept_tree(llama, [{"role": "user", "content": "an ox?"}], "ox/elk", method="read")
    torch.testing.assert_close(measured.splits[0].curve, tree.distances[0], rtol=1e-3, atol=1e-5)
    assert (measured.splits[0].layer, measured.splits[0].span) == (tree.branch_layers["ox/elk"], tree.spans["ox/elk"])
    measured.report(tmp_path / "two.html")
    assert json.loads(json.dumps(measured.to_dict(), allow_nan=False))["contexts"] == [chat]
    assert_explained(measured)


def test_the_heads_that_read_a_split(llama, tiny_folder):
    measured = mc.concept_hierarchy(llama, "a {} is", ["ox", "cat"])
    tree = mc.concept_tree(llama, "a ox is", "ox/cat", method="read")
    torch.testing.assert_close(
        measured.readers(llama, layers="all").shares, tree.readers(llama, 0, layers="all").shares
    )
    with pytest.raises(ValueError, match="does not reproduce"):
        measured.readers(llama, fwd_hooks=[("blocks.1.hook_mlp_out", lambda output, hook: 0 * output)])


def test_a_slot_at_the_end_is_flagged_for_a_score(llama):
    assert "end in different tokens" in str(mc.concept_hierarchy(llama, "a {}", ["cat", "dog"], "paper"))


PRIVATE = torch.Generator()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"template": "no slot"}, "no slot"),
        ({"template": ["a {} is", "a {}"]}, "ends the prompt"),
        ({"template": "{} is", "prepend_bos": False}, "first token"),
        ({"template": []}, "from 1 to 1,000 templates"),
        ({"words": ["cat", "cat", " "]}, "only 'cat'"),
        ({"words": map(str, range(2001))}, "from 2 to 2,000"),
        ({"words": None}, "words="),
        ({"kind": "verb"}, "cannot go with a template"),
        ({"template": None, "kind": "nouns"}, "Unknown kind"),
        ({"k": 5}, "method='paper'"),
        ({"tau": 1.5}, "between 0 and 1"),
        ({"layers": [1, 2]}, "True, False or None"),
        ({"layers": False, "method": "paper"}, "use 'read'"),
        ({"method": "causal"}, "no distance between two words"),
        ({"fwd_hooks": [("blocks.0.hook_mlp_out", lambda x, hook: x + torch.randn_like(x))]}, "noise|random"),
        (
            {"fwd_hooks": [("blocks.0.hook_mlp_out", lambda x, hook: x + 9 * torch.randn(48, generator=PRIVATE))]},
            "noise",
        ),
    ],
)
def test_bad_input(llama, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mc.concept_hierarchy(llama, **{"template": "a {} is", "words": ["ox", "cat"]} | arguments)


def test_the_command(tiny_folder, tmp_path, capsys, measured):
    (words := tmp_path / "words.csv").write_text("word\n" + "\n".join(WORDS))
    options = ["--model", str(tiny_folder("llama")), *(part for text in SHORT for part in ("--template", text))]
    outputs = ["--save", str(tmp_path / "h.mchier"), "--newick", str(tmp_path / "h.nwk")]
    for arguments, status in (
        ([str(words), "--json", *outputs], 0),
        ([str(words), "--save", str(words)], 2),
        (["ox"], 2),
    ):
        with pytest.raises(SystemExit) as stop:
            main(["hierarchy", *arguments, *options])
        assert stop.value.code == status
    printed = capsys.readouterr()
    assert [split["layer"] for split in json.loads(printed.out)["splits"]] == [split.layer for split in measured.splits]
    assert "There is no file 'ox'" in printed.err and words.read_text().startswith("word")
    assert (tmp_path / "h.nwk").read_text().strip() == mc.ConceptHierarchy.load(tmp_path / "h.mchier").to_newick()
    with pytest.raises(SystemExit):
        main(["hierarchy", "ox", "cat", "--no-layers", *options])
    assert "shape only" in capsys.readouterr().out


def test_the_command_speaks_before_it_imports_pytorch():
    """Here no numerical library can be imported at all."""
    blocked = "import sys; sys.modules['numpy'] = None; from mindcraft_tl.cli.main import main; main()"
    environment = {name: value for name, value in os.environ.items() if name != "TQDM_DISABLE"}
    command = [sys.executable, "-c", blocked, "hierarchy", "ox", "cat"]
    assert subprocess.run(command, capture_output=True, text=True, env=environment).stderr.startswith(
        "Reading the input"
    )


def test_a_space_that_ends_a_template_is_left_to_the_next_word_as_in_a_tree(llama):
    spaced = mc.concept_hierarchy(llama, ["a {} is ", "a {} is"], ["cat", "dog"])
    effect = mc.concept_tree(llama, "a cat is ", "cat/dog", method="read").effects["cat/dog"]
    assert spaced.contexts == ("a {} is",) and float(spaced.distances[-1, 0, 1]) == pytest.approx(effect, abs=1e-4)
    assert spaced.readers(llama).effect == pytest.approx(effect, abs=1e-4)
    assert mc.concept_hierarchy(llama, "a {} is ", ["cat", "dog"], method="paper").contexts == ("a {} is ",)


def test_the_command_reads_a_write_protected_file(tiny_folder, tmp_path, capsys):
    words = tmp_path / "words.txt"
    words.write_text("cat\ndog\n")
    words.chmod(0o444)
    with pytest.raises(SystemExit) as stop:
        main(["hierarchy", str(words), "--template", "a {} is", "--model", str(tiny_folder("llama")), "--json"])
    assert stop.value.code == 0 and json.loads(capsys.readouterr().out)["words"] == ["cat", "dog"]
