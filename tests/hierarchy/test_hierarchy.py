"""Hierarchies of tiny models, against plain `transformers` and against trees of one pair."""

import json
from itertools import combinations

import numpy as np
import pytest
import tiny
import torch
from explained import assert_explained
from plain_cuts import cut_logits

import mindcraft_tl as mc
from mindcraft_tl.base.progress import reporting
from mindcraft_tl.cli.main import main
from mindcraft_tl.hierarchy import distances, meaning, pool
from mindcraft_tl.hierarchy.contexts import CONTEXTS, guess_kind
from mindcraft_tl.model import Setup

TEMPLATE = "She saw a {} and then she"
WORDS = ["cat", "cot", "cut", "dog", "dig", "tax", "big tax", "cab", "bat", "$1"]
SHORT = ["a {} is", "my {}, so", "{} or {} is"]


@pytest.fixture(scope="module")
def llama(tiny_folder):
    return mc.load(tiny_folder("llama"), device="cpu")


@pytest.fixture(scope="module")
def found(llama):
    return mc.concept_hierarchy(llama, SHORT, WORDS)


def rank(layer):
    return 4 if layer is None else layer


def nodes(cluster):
    return [cluster, *(node for child in cluster.children for node in nodes(child))]


def plain_log_probs(hf, template, word):
    """[layer, vocabulary]. The tokenizer has a token for each byte, and a word is hidden with the space before it."""
    text, hidden = "", []
    for before in template.split("{}")[:-1]:
        text += before
        hidden += range(1 + len(text) - text.endswith(" "), 1 + len(text) + len(word))
        text += word
    tokens = [0, *tiny.tokenizer().encode(template.replace("{}", word), add_special_tokens=False)]
    return torch.stack([cut_logits(hf, tokens, hidden, range(layer + 1, 4))[-1] for layer in range(4)]).log_softmax(-1)


def plain_distances(hf, templates, words):
    logs = torch.stack([torch.stack([plain_log_probs(hf, each, word) for word in words], 1) for each in templates])
    one_way = (logs.exp()[:, :, :, None] * (logs[:, :, :, None] - logs[:, :, None])).sum(-1)
    return (one_way + one_way.mT).mean(0), logs.exp().mean(0)


@pytest.mark.model
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_distances_are_those_of_whole_passes(load_tiny, tiny_folder, name):
    found = mc.concept_hierarchy(load_tiny(name), SHORT[1:], ["ox", "cat", "big tax"], prepend_bos=True)
    expected, _ = plain_distances(tiny.plain_model(tiny_folder(name)), SHORT[1:], found.words)
    torch.testing.assert_close(found.distances.double(), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["llama", "gemma2"])  # the second caps its logits
def test_blocks_of_words_and_a_pool_on_disk_change_nothing(tiny_folder, name, monkeypatch):
    model = mc.load(tiny_folder(name), device="cpu")
    whole = mc.concept_hierarchy(model, SHORT[:2], WORDS)
    monkeypatch.setattr(distances, "BLOCK", 5 * 264)
    monkeypatch.setattr(distances, "HELD", 5_000)
    monkeypatch.setattr(pool, "KEPT", 100)
    parts = mc.concept_hierarchy(model, SHORT[:2], WORDS)
    torch.testing.assert_close(parts.distances, whole.distances, rtol=1e-3, atol=1e-5)
    assert parts.table().drop(columns="size").equals(whole.table().drop(columns="size"))
    assert parts.rescore(tau=0.01).split_layers == whole.rescore(tau=0.01).split_layers
    assert parts.between(*parts.splits[0].sides).interval == whole.between(*whole.splits[0].sides).interval
    sides = whole.splits[0].sides[1][:1], whole.splits[0].sides[0]
    assert (parts.between(*sides).layer, parts.between(*sides).interval) == (whole.between(*sides).layer, None)


@pytest.mark.parametrize("tau", [None, 0.05])
def test_each_split_stands_where_its_sides_pass_tau(found, tau):
    found, places = found.rescore(tau=tau), {word: index for index, word in enumerate(found.words)}
    final = found.distances[-1].numpy()[np.triu_indices(len(WORDS), 1)]
    assert found.tau == pytest.approx(tau or np.median(final) / 4)
    own = {}
    for split in found.splits:
        a, b = ([places[word] for word in side] for side in split.sides)
        curve = found.distances[:, a][:, :, b].mean((1, 2))
        torch.testing.assert_close(split.curve, curve)
        own[frozenset(a + b), split] = next((layer for layer in range(4) if curve[layer] > found.tau), 4)
        assert rank(found.between(*split.sides).layer) == own[frozenset(a + b), split]
    for words, split in own:
        assert rank(split.layer) == min(layer for (below, _), layer in own.items() if below <= words)
        assert {found.split_layers[a, b] for a in split.sides[0] for b in split.sides[1]} == {split.layer}
        assert rank(split.interval[0]) <= rank(split.layer) <= rank(split.interval[1])


def test_a_draw_is_the_hierarchy_of_the_contexts_drawn(llama, found):
    sides = ["cat", "dog"], ["tax", "$1"]
    for context, template in enumerate(SHORT):
        alone = mc.concept_hierarchy(llama, template, WORDS).between(*sides).layer
        assert set(found.resampled_layers(*sides)[found.growth.weights[1:, context] == 1]) == {rank(alone)}


def test_a_splits_tokens_are_those_that_it_moves_most(llama, tiny_folder, monkeypatch):
    monkeypatch.setattr(meaning, "LIKELIEST", 264)
    found = mc.concept_hierarchy(llama, SHORT[:2], ["ox", "cat", "cot", "big tax"], prepend_bos=True)
    _, chances = plain_distances(tiny.plain_model(tiny_folder("llama")), SHORT[:2], found.words)
    for split in (*found.splits, *found.rescore(tau=1e-4).splits):
        p, q = (chances[min(rank(split.layer), 3), [*map(found.words.index, side)]].mean(0) for side in split.sides)
        terms = (p - q) * ((p + 3e-4) / (q + 3e-4)).log().abs()
        expected = [[Setup(llama).label(int(token)) for token in each.topk(3).indices] for each in (terms, -terms)]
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


def test_scores_are_pooled_by_their_mean_layer_and_take_a_new_tau(llama, tmp_path):
    pooled = mc.concept_hierarchy(llama, SHORT, WORDS, "paper", k=5)
    each = [mc.concept_hierarchy(llama, template, WORDS, "paper", k=5) for template in SHORT]
    torch.testing.assert_close(pooled.distances, sum(one.distances for one in each) / 3)
    for two, layer in pooled.branch_layers.items():
        assert -0.5 <= np.mean([rank(one.branch_layers[two]) for one in each]) - rank(layer) < 1
    pooled.save(tmp_path / "paper.mchier")
    rescored = mc.ConceptHierarchy.load(tmp_path / "paper.mchier").rescore(tau=0.5)
    assert rescored.table().equals(mc.concept_hierarchy(llama, SHORT, WORDS, "paper", k=5, tau=0.5).table())
    assert rescored.split_layers != pooled.split_layers == rescored.rescore(tau=None).split_layers


def test_the_order_of_the_words_changes_nothing(llama, found):
    other = mc.concept_hierarchy(llama, [*SHORT, SHORT[0]], [*WORDS[::-1], " cat ", ""])
    assert other.table().equals(found.table()) and other.root == found.root
    assert "Repeated, and counted once: 'cat'." in other.notes


def test_a_random_model_has_no_structure_in_the_built_in_contexts(llama):
    heard = []
    with reporting(lambda what, _: heard.append(what)):
        found = mc.concept_hierarchy(llama, words={"pet": ["cat", "dog", "emu"], "tree": ["oak", "elm", "spruce"]})
    assert (found.words, found.contexts) == (("cat", "dog", "elm", "emu", "oak", "spruce"), CONTEXTS["noun"])
    assert "found no structure" in found.summary() and all(split.weak for split in found.splits)
    assert "Measuring contexts" in heard


def test_the_model_tells_the_kind_of_the_words(gpt2):
    kinds = {"noun": "duck fly hammer rose", "verb": "swim argue bake buy", "adjective": "sour tiny angry warm"}
    assert [guess_kind(Setup(gpt2), words.split()) for words in kinds.values()] == list(kinds)


def test_two_words_in_a_conversation(llama, tmp_path):
    chat = [{"role": "user", "content": "an {}?"}]
    found = mc.concept_hierarchy(llama, chat, ["ox", "elk"])
    tree = mc.concept_tree(llama, [{"role": "user", "content": "an ox?"}], "ox/elk", method="read")
    torch.testing.assert_close(found.splits[0].curve, tree.distances[0], rtol=1e-3, atol=1e-5)
    found.report(tmp_path / "two.html")
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["contexts"] == [chat]
    assert_explained(found)


def test_the_heads_that_read_a_split(llama, tiny_folder):
    found = mc.concept_hierarchy(llama, "a {} is", ["ox", "cat"])
    tree = mc.concept_tree(llama, "a ox is", "ox/cat", method="read")
    torch.testing.assert_close(found.readers(llama, layers="all").shares, tree.readers(llama, 0, layers="all").shares)
    with pytest.raises(ValueError, match="does not reproduce"):
        found.readers(llama, fwd_hooks=[("blocks.1.hook_mlp_out", lambda output, hook: 0 * output)])


def test_a_slot_at_the_end_is_flagged_for_a_score(llama):
    assert "end in different tokens" in str(mc.concept_hierarchy(llama, "a {}", ["cat", "dog"], "paper"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"template": "no slot"}, "no slot"),
        ({"template": ["a {} is", "a {}"]}, "ends the prompt"),
        ({"template": []}, "from 1 to 1,000 templates"),
        ({"words": ["cat", "cat", " "]}, "only 'cat'"),
        ({"words": map(str, range(2001))}, "from 2 to 2,000"),
        ({"words": None}, "words="),
        ({"kind": "verb"}, "cannot go with a template"),
        ({"template": None, "kind": "nouns"}, "Unknown kind"),
        ({"k": 5}, "method='paper'"),
        ({"tau": -1}, "in nats"),
        ({"method": "causal"}, "no distance between two words"),
        ({"fwd_hooks": [("blocks.0.hook_mlp_out", lambda x, hook: x + torch.randn_like(x))]}, "noise|random"),
    ],
)
def test_bad_input(llama, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mc.concept_hierarchy(llama, **{"template": "a {} is", "words": ["ox", "cat"]} | arguments)


def test_the_command(tiny_folder, tmp_path, capsys, found):
    (words := tmp_path / "words.csv").write_text("word\n" + "\n".join(WORDS))
    options = ["--model", str(tiny_folder("llama")), *(part for each in SHORT for part in ("--template", each))]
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
    assert [split["layer"] for split in json.loads(printed.out)["splits"]] == [split.layer for split in found.splits]
    assert "There is no file 'ox'" in printed.err and words.read_text().startswith("word")
    assert (tmp_path / "h.nwk").read_text().strip() == mc.ConceptHierarchy.load(tmp_path / "h.mchier").to_newick()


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
