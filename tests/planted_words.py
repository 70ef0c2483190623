"""Hierarchies whose truth is known: from words that are points, with no model; and from a model built by hand."""

from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
from scipy.spatial.distance import pdist
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import mindcraft_tl as mc
from mindcraft_tl.hierarchy.reading import Reading, split_effects
from mindcraft_tl.hierarchy.structure import judge_structure, spread_of
from mindcraft_tl.hierarchy.tree import support_in

EVERYDAY = Path(__file__).parents[1] / "nbs/tutorials/everyday.mchier"


@cache
def everyday():
    return mc.ConceptHierarchy.load(EVERYDAY)


def from_distances(words, distances, contexts=None, categories=None, lengths=None, familiarity=None):
    """`distances` is `[context, layer, pair]`, and `words` are sorted."""
    base, distances = everyday(), np.float32(distances)
    gaps, lengths = distances[:, -1], np.ones(len(words), int) if lengths is None else np.array(lengths)
    tree = Reading.join(gaps.mean(0))
    curves = np.array([[split_effects(tree, layer) for layer in layers] for layers in distances]).swapaxes(1, 2)
    arrays = {"gaps": gaps, "mean": distances.mean(0), "each": distances, "curves": curves}
    support = support_in(tree, gaps, Reading.join)
    reading = replace(
        base.measurement, words=tuple(words), n_layers=distances.shape[1], tree=tree, support=support, **arrays
    )
    return replace(
        base,
        words=tuple(words),
        categories=categories or {},
        contexts=tuple(contexts or (f"{number} {{}} is" for number in range(len(distances)))),
        kind=None,
        lengths=tuple(lengths.tolist()),
        structure=judge_structure(spread_of(gaps, lengths), familiarity, words).with_shape(gaps, lengths),
        split_tokens=(((), ()),) * (len(words) - 1),
        measurement=reading,
    )


def groups_of(n_words):
    return [np.arange(n_words) * count // n_words for count in (2, max(4, n_words // 12), n_words)]


def planted_distances(n_words, sizes=(1.0, 0.7, 0.3), starts=(2, 2, 2), noise=0.2, n_contexts=6, seed=0, truth=0):
    """Level k moves a word by `sizes[k]`, over six of twelve layers from `starts[k]`. `seed` draws the contexts."""
    fixed, random = np.random.default_rng([truth, 1]), np.random.default_rng(seed)
    levels = zip(sizes, groups_of(n_words), strict=True)
    places = [size * fixed.normal(size=(n_words, 100))[group] / 10 for size, group in levels]
    distances = []
    for _ in range(n_contexts):
        ramps = [np.clip((np.arange(12) - start - random.normal(0, noise)) / 6, 0, 1)[:, None] for start in starts]
        seen = [level + noise * random.normal(size=(n_words, 100)) / 10 for level in places]
        distances.append(sum(ramp * pdist(level, "sqeuclidean") for ramp, level in zip(ramps, seen, strict=True)))
    return np.array(distances)


def planted(words, lengths=None, familiarity=None, contexts=None, **options):
    words = sorted(words)
    groups = zip(words, *groups_of(len(words)), strict=True)
    categories = {word: (f"realm {realm}", f"class {kind}") for word, realm, kind, _ in groups}
    return from_distances(words, planted_distances(len(words), **options), contexts, categories, lengths, familiarity)


TAXONOMY = {a + b + c: (a, a + b) for a, b, c in product("ab", "xy", "12345")}
FRAMES = ["the {} is", "the the {} is", "the {} is is", "is the {} the"]


def reading_model(coarse_block, fine_block):
    """Eight blocks that do nothing, but for two that each copy one trait of every token to all later ones."""
    vocabulary = ["<s>", "<unk>", "the", "is", *TAXONOMY]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="<s>", unk_token="<unk>")
    shape = {"hidden_size": 16, "intermediate_size": 4, "num_hidden_layers": 8, "num_attention_heads": 2}
    network = LlamaForCausalLM(LlamaConfig(vocab_size=len(vocabulary), **shape)).requires_grad_(False)
    for name, weight in network.named_parameters():
        weight.fill_("norm" in name)
    embedding = network.model.embed_tokens.weight
    embedding[:, 0] = 4  # which holds the norm steady
    for row, (realm, kind, number) in enumerate(TAXONOMY, 4):
        embedding[row, 1] = 1 if realm == "a" else -1
        embedding[row, 2 + (realm == "b")] = 0.5 if kind == "x" else -0.5
        embedding[row, 4] = 0.03 * int(number)
    for block, traits in ((coarse_block, [1]), (fine_block, [2, 3, 4])):
        attention = network.model.layers[block].self_attn
        for trait in traits:
            attention.v_proj.weight[trait, trait] = attention.o_proj.weight[8 + trait, trait] = 1
            network.lm_head.weight[trait, 8 + trait] = 3
    return mc.load(network, tokenizer=tokenizer)
