from itertools import combinations

import pytest
from pictures import assert_legible

import mindcraft_tl as mc
from mindcraft_tl.model.engine import read as reading

pytestmark = pytest.mark.model
TEMPLATE = "She saw a {} and then she"
WORDS = ["cat", "cot", "cut", "dog", "dig", "tax", "big tax", "cab", "bat", "$1"]


def rank(layer):
    return 4 if layer is None else layer


def nodes(cluster):
    return [cluster, *(node for child in cluster.children for node in nodes(child))]


@pytest.mark.parametrize(("method", "tau"), [("paper", 0.97), ("stable", 0.98), ("raw", 0.95)])
def test_clusters_hold_only_words_that_have_not_separated(model, method, tau):
    hierarchy = mc.concept_hierarchy(model, TEMPLATE, WORDS, method=method, tau=tau)
    for word in WORDS:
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


def test_the_order_of_the_words_changes_nothing(model):
    first, second = (mc.concept_hierarchy(model, TEMPLATE, words) for words in (WORDS, WORDS[::-1]))
    assert (first.split_layers, first.root) == (second.split_layers, second.root)
    assert len(first.to_frame()) == 45


def test_200_words_share_their_passes(model, monkeypatch):
    lengths, run = [], reading.run_pass
    monkeypatch.setattr(
        reading, "run_pass", lambda setup, one, names: lengths.append(len(one.tokens[0])) or run(setup, one, names)
    )
    hierarchy = mc.concept_hierarchy(model, "A long shared beginning: {}.", [f"{n:03}" for n in range(200)])
    assert 0 < len(lengths) <= 3 and sum(lengths) < 200 * 3
    assert_legible(hierarchy.plot())


def test_a_slot_at_the_end_is_flagged(model):
    assert "end in different tokens" in str(mc.concept_hierarchy(model, "a {}", ["cat", "dog"]))


@pytest.mark.parametrize(
    ("template", "words", "message"),
    [
        ("no slot", WORDS, "no slot"),
        (TEMPLATE, ["cat"], "from 2 to 2,000"),
        (TEMPLATE, ["cat", "dog", "cat"], "'cat' is repeated"),
        (TEMPLATE, ["cat", " "], "not a word"),
    ],
)
def test_bad_input(model, template, words, message):
    with pytest.raises(ValueError, match=message):
        mc.concept_hierarchy(model, template, words)
