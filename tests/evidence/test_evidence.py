"""Stability and controls, against trees built again."""

from dataclasses import replace

import numpy as np
import plain
import pytest
import tiny
import torch
from explained import assert_explained
from pictures import assert_legible, by_gid

import mindcraft_tl as mc
from mindcraft_tl.model.fast.products import in_bfloat16
from mindcraft_tl.model.read import read
from mindcraft_tl.model.setup import Setup

pytestmark = pytest.mark.model
TEXT, PAIRS = "The old pilot flew north, and she", ["old/very young", "pilot/goose", "north/south", "and/but", "she/it"]
ABLATION = ("blocks.0.attn.hook_z", lambda z, hook: z * torch.tensor([0.0, 1, 1, 1])[:, None])


def ranks(layers, n_layers=4):
    return [n_layers if layer is None else layer for layer in layers]


def test_stability_covers_the_trees_built_again(model):
    def layers(text=TEXT, **changes):
        return list(
            mc.concept_tree(model, text, PAIRS, **{"k": 5, "prepend_bos": True} | changes).branch_layers.values()
        )

    result = mc.stability(model, mc.concept_tree(model, TEXT, PAIRS, k=5, prepend_bos=True), prefixes=["So: "])
    expected = {
        "as built": layers(),
        "k = 4": layers(k=4),
        "k = 6": layers(k=6),
        "τ = 0.89": layers(tau=0.89),
        "τ = 0.91": layers(tau=0.91),
        "no BOS": layers(prepend_bos=False),
        "prefix “So:␣”": layers("So: " + TEXT),
    }
    assert result.variants.layers == expected | {"bfloat16": result.variants.layers["bfloat16"]}
    table = dict(zip(PAIRS, np.array([ranks(each) for each in result.variants.layers.values()]).T, strict=True))
    assert {p: ranks(r) for p, r in result.ranges.items()} == {p: [row.min(), row.max()] for p, row in table.items()}
    assert result.orderings == [(a, b) for a in PAIRS for b in PAIRS if all(table[a] < table[b])]
    assert result.orderings and any(low != high for low, high in result.ranges.values())

    figure = result.plot()
    assert_legible(figure)
    for index, row in enumerate(table.values()):
        assert list(by_gid(figure, f"range-{index}")[0].get_xdata()) == [min(row.min(), 3.5), min(row.max(), 3.5)]


def test_rounding_is_of_the_size_of_bfloat16s(model):
    prompts, setup = mc.concept_tree(model, TEXT, PAIRS).tokens, Setup(model)
    exact, rounded, again = (
        read(each, prompts, ["attn.hook_v"])[0] for each in (setup, setup.but(rounded=True), setup)
    )
    assert 1e-3 < (rounded - exact).norm() / exact.norm() < 0.1
    assert again.equal(exact)


def test_stability_says_what_it_left_out(model, tiny_folder):
    hooked = mc.stability(model, mc.concept_tree(model, TEXT, PAIRS, fwd_hooks=[ABLATION]), fwd_hooks=[ABLATION])
    assert set(hooked.skipped) == {"BOS", "prefixes"} and "Not tried, BOS" in str(hooked)
    rounded = mc.load(tiny_folder("llama"), dtype="bfloat16", device="cpu")
    assert set(mc.stability(rounded, mc.concept_tree(rounded, TEXT, PAIRS, chat=True)).skipped) == {"BOS"}


def test_stability_lists_every_ordering(model):
    result = mc.stability(model, mc.concept_tree(model, TEXT, PAIRS), prefixes=False)
    layers = dict.fromkeys(["as built", "other"], (0, 1, 1, 2, None))
    result = replace(result, variants=replace(result.variants, layers=layers, n_layers=dict.fromkeys(layers, 4)))
    assert list(result.precedes.values()) == [PAIRS[1:], PAIRS[3:], PAIRS[3:], PAIRS[4:], []]
    assert str(result).splitlines()[-4].startswith("Orderings that hold throughout: 9 of 10.")
    assert str(result).splitlines()[-3:] == [
        "old/very young  <  pilot/goose, north/south, and/but, she/it",
        "pilot/goose, north/south  <  and/but, she/it",
        "and/but  <  she/it",
    ]


def test_where_a_prefix_goes(model):
    """After a BOS that the text holds; never before a chat template, nor past the context window."""

    def stability(text, **options):
        return mc.stability(model, mc.concept_tree(model, text, PAIRS, method="causal"), **options)

    seen = []
    spy = ("hook_embed", lambda embedded, hook: seen.append(embedded[0, 0].clone()))
    tree = mc.concept_tree(model, "<s>" + TEXT, PAIRS[:1], fwd_hooks=[spy])
    assert mc.stability(model, tree, prefixes="So: ", fwd_hooks=[spy]).prefixed == ("prefix “So:␣”",)
    assert all(first.equal(model.W_E[0]) for first in seen)
    assert "Give it as messages" in stability(f"<s>[{TEXT}]>").skipped["prefixes"]
    full = stability(TEXT, prefixes=["So: ", "x" * 230])
    assert len(full.prefixed) == 1 and "no room for 1 of the 2" in full.skipped["prefixes"]


def chat(prefix=""):
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": prefix + TEXT}]


def distance(a, b):
    return -(a - b).norm(dim=-1) / a.norm(dim=-1)


@pytest.mark.parametrize(
    ("text", "method"),
    [
        (lambda prefix="": prefix + TEXT, "causal"),
        (lambda prefix="": prefix + TEXT, mc.Method("mine", "hook_mlp_out", k=30, score=distance, tau=-0.4)),
        (lambda prefix="": prefix + TEXT, mc.Method("word", "hook_resid_pre", at="word", tau=0.2)),
        (lambda prefix="": prefix + TEXT, "read"),
        (chat, "read"),
        (chat, "stable"),
    ],
    ids=["causal", "a user's score", "at the word", "read", "read chat", "chat"],
)
def test_checks_take_any_tree(model, text, method):
    def layers(prompt, pairs=PAIRS[:3]):
        return list(mc.concept_tree(model, prompt, pairs, method=method).branch_layers.values())

    tree = mc.concept_tree(model, text(), PAIRS[:3], method=method)
    stability = mc.stability(model, tree, prefixes=["So: "])
    assert stability.variants.layers["prefix “So:␣”"] == layers(text("So: "))

    controls = mc.controls(model, tree, n_bases=2, replacements=dict.fromkeys(PAIRS[:3], ["x", "yy"]))
    assert list(controls.swap_layers["pilot/goose"].values()) == layers(text(), "pilot/x pilot/yy")
    assert bool(controls.basis_layers) == (method == "stable") != ("no random one is drawn" in str(controls))

    check = mc.causal_check(model, tree)
    assert check.carried.equal(mc.causal_check(model, mc.concept_tree(model, text(), PAIRS[:3])).carried)
    entered = [None if at is None else at + 1 - tree.scoring.lag for at in tree.branch_layers.values()]
    expected = [
        np.nan if at is None else [*row, 1][at] for row, at in zip(check.carried.tolist(), entered, strict=True)
    ]
    np.testing.assert_allclose(check.to_frame().carried_at_branch.astype(float), expected, atol=1e-3)
    for result in (stability, stability.variants, controls, check):
        assert_explained(result)


def test_a_loaded_tree_asks_for_its_function(model, tmp_path):
    method = mc.Method("mine", score=distance, tau=-0.4)
    mc.concept_tree(model, TEXT, PAIRS[:1], method=method).save(tmp_path / "a.mctree")
    loaded = mc.ConceptTree.load(tmp_path / "a.mctree")
    with pytest.raises(ValueError, match="needs the function 'distance'"):
        mc.stability(model, loaded)
    assert mc.stability(model, loaded.rescore(method=method), prefixes=False).ranges.keys() == {PAIRS[0]}


def test_controls_are_seeded_swaps_of_the_same_word(gpt2):
    tree = mc.concept_tree(gpt2, "Cooks served soup, so we", ["Cooks/Thieves", "soup/beer"], method="stable")
    result = mc.controls(gpt2, tree, n=6, n_bases=2, seed=1)
    for pair, swap in zip(tree.pairs, tree.swaps, strict=True):
        words = list(result.swap_layers[pair])
        assert len(words) == 6 and all(word.isalnum() for word in words) and swap.replacement not in words
        again = mc.concept_tree(gpt2, tree.text, [(swap.word, word) for word in words], method="stable")
        assert list(result.swap_layers[pair].values()) == list(again.branch_layers.values())
        (own,), others = ranks([tree.branch_layers[pair]], 12), np.array(ranks(again.branch_layers.values(), 12))
        assert result.percentiles[pair] == pytest.approx(100 * np.mean((others < own) + (others == own) / 2))
    alone = mc.concept_tree(gpt2, tree.text, tree.swaps[:1], method="stable")
    for seed in (1, 2):
        (words,) = mc.controls(gpt2, alone, n=6, n_bases=0, seed=seed).swap_layers.values()
        assert (words == result.swap_layers["Cooks/Thieves"]) == (seed == 1)
    assert_legible(result.plot())


def test_random_bases(model, tiny_folder):
    from scipy.stats import ortho_group

    tree = mc.concept_tree(model, TEXT, PAIRS, k=3)
    result = mc.controls(model, tree, n_bases=4, seed=5, replacements=dict.fromkeys(PAIRS, ["x", "y"]))
    hf, rotations, draws = tiny.plain_model(tiny_folder("llama")), ortho_group(24, seed=5), []
    original, *others = (plain.values(hf, list(tokens)) for tokens in tree.tokens)
    spectra = [mc.value_spectrum(model, layer) for layer in range(4)]
    for rotation in (rotations.rvs() for _ in range(4)):
        bases = [s.vectors.numpy() @ rotation * s.values.numpy() for s in spectra]
        draws.append([plain.first_below(plain.paper_scores(original, other, bases, k=3), 0.9) for other in others])
    assert list(result.basis_layers.values()) == list(zip(*draws, strict=True))
    assert len(set(map(tuple, draws))) > 1
    with pytest.raises(ValueError, match="Give your own with replacements="):
        mc.controls(model, tree)  # a byte-level vocabulary has no words


def test_rounding_in_float32_kernels_is_that_of_autocast(model):
    tokens = torch.tensor(mc.concept_tree(model, TEXT, PAIRS[:1]).tokens[:1])
    with torch.no_grad():
        exact = model(tokens)
        with torch.autocast("cpu", torch.bfloat16):
            native = model(tokens).float()
        with in_bfloat16(tokens.device):
            ours = model(tokens).float()
    assert (ours - exact).norm() == pytest.approx(float((native - exact).norm()), rel=0.3)
    assert (ours - native).norm() < (native - exact).norm()
