"""Hierarchies: agreement with public taxonomies, the test of structure, speed and memory.

./run exec python benchmarks/hierarchy.py agreement [--model NAME] [--shuffled] [--sets bless essli] [--per-class 4]
./run exec python benchmarks/hierarchy.py structure [--model NAME] [--shuffled]
./run exec python benchmarks/hierarchy.py speed [--model NAME] [--words 200] [--contexts 12]
./run exec python benchmarks/hierarchy.py memory [--model NAME] [--words 2000] [--contexts 12] [--width 64]

The public sets are BLESS (Baroni and Lenci, 2011) and the verbs of the ESSLLI 2008 workshop, in ../shared. The levels
above BLESS's classes are model-labelled, and the other words are model-written. `--keep FOLDER` saves each "read"
hierarchy, and uses it again.
"""

import argparse
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import rankdata, spearmanr
from timing import peak_extra_bytes
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import mindcraft_tl as mc
from mindcraft_tl.hierarchy.agreement import nearness_of, share_agreeing
from mindcraft_tl.hierarchy.contexts import CONTEXTS, fill_in
from mindcraft_tl.hierarchy.growing import grow
from mindcraft_tl.hierarchy.words import Taxonomy, read_words

DATA = Path(__file__).resolve().parents[2] / "shared/data/categories"
ANIMALS = ("water_animal", "bird", "ground_mammal", "amphibian_reptile", "insect")
PLANTS = ("vegetable", "fruit", "tree")
OWN = {
    "nonsense": "blicket florp wuggle snerd trabe plonf zindle quoam drisk vemp glorn skeef moxil prund thwib jorble "
    "crand yusk fendle brolt",
    "rare animals": "quoll dhole gerenuk binturong solenodon dotterel hoatzin kagu pratincole drongo burbot gudgeon "
    "opah wrasse tench tuatara gharial taipan tegu boomslang",
    "common animals": "camel wolf otter parrot swan heron shark eel sardine mosquito beetle termite",
    "days and months": "Monday Tuesday Friday Sunday January April July October",
    "things": "drill pliers rake trumpet violin drum tractor taxi canoe sock trousers apron",
}


def load(options: Namespace) -> tuple[Any, Any, Any]:
    """The model for us, and for plain `transformers`. They share their weights."""
    torch.manual_seed(0)
    if options.width:
        config = AutoConfig.from_pretrained(options.model, hidden_size=options.width, num_attention_heads=2)
        hf = AutoModelForCausalLM.from_config(config).eval()
    else:
        hf = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    for weight in hf.parameters() if options.shuffled else ():
        weight.copy_(weight.flatten()[torch.randperm(weight.numel())].view_as(weight))
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    return mc.load(hf, tokenizer=tokenizer, device="cpu"), hf, tokenizer


def read(model: Any, words: Any, name: str, options: Namespace) -> mc.ConceptHierarchy:
    path = options.keep and options.keep / f"{Path(options.model).name}-{options.shuffled}-{name}-{len(words)}.mchier"
    if path and path.exists():
        return mc.ConceptHierarchy.load(path)
    found = mc.concept_hierarchy(model, words=words)
    if path:
        found.save(path)
    return found


def public_set(name: str, per_class: int) -> Taxonomy:
    """Of BLESS, `per_class` words at even steps through each class in alphabetical order. 0 takes all."""
    if name == "essli":
        paths = read_words(DATA / "essli-2008.csv").categories
        return {word: tuple(path[0].split("-")[::-1]) for word, path in paths.items()}
    classes = {}
    for word, (own,) in read_words(DATA / "bless.csv").categories.items():
        classes.setdefault(own, []).append(word)
    paths = {}
    for own, words in classes.items():
        above = ("living", "animal") if own in ANIMALS else ("living", "plant") if own in PLANTS else ("made",)
        count = min(per_class or len(words), len(words))
        paths |= {words[len(words) * step // count]: (*above, own) for step in range(count)}
    return paths


def between_halves(found: mc.ConceptHierarchy, rounds: int = 20) -> float:
    """Spearman's ρ between the pairs' layers in the trees of two random halves of the contexts; the mean of rounds."""

    def layers(half: np.ndarray) -> np.ndarray:
        even = np.full((1, len(half)), 1 / len(half))
        growth = grow(found.rule, found.arrays.each[half], found.n_layers, found.arrays.lengths, even)
        return replace(found, growth=growth).pair_splits()

    random = np.random.default_rng(0)
    halves = (np.array_split(random.permutation(len(found.contexts)), 2) for _ in range(rounds))
    return np.mean([spearmanr(layers(a), layers(b))[0] for a, b in halves])


def ranked_agreement(alike: np.ndarray, found: mc.ConceptHierarchy) -> float:
    """Of any `[word, word]` that is high for near words."""
    ranks = rankdata(alike, "dense").reshape(alike.shape)
    return share_agreeing(ranks, nearness_of([found.categories[word] for word in found.words]), np.ones(len(alike)))


def best_cosine(hf: Any, tokenizer: Any, found: mc.ConceptHierarchy) -> float:
    """The cosine of the states at each word's last token, averaged over the contexts, at the layer that agrees best."""
    total = 0
    for context in found.contexts:
        filled = (fill_in(context, word) for word in found.words)
        rows = [[found.tokens[0], *tokenizer.encode(each.text[: each.spans[0][1]])] for each in filled]
        padded = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], batch_first=True)
        states = torch.stack(hf.base_model(padded, output_hidden_states=True).hidden_states)
        unit = torch.nn.functional.normalize(states[:, range(len(rows)), [len(row) - 1 for row in rows]], dim=-1)
        total = total + unit @ unit.mT
    return max(ranked_agreement(layer.numpy(), found) for layer in total)


def agreement(options: Namespace) -> None:
    model, hf, tokenizer = load(options)
    for name in options.sets:
        found = read(model, paths := public_set(name, options.per_class), name, options)
        print(f"\n{name}: {found.settings}\n{found.summary()}\n{found.coarse_before_fine().levels}", flush=True)
        rows = {"read": (found.agreement().value, between_halves(found), found.structure.found)}
        for method in ("paper", "raw", "stable"):
            other = mc.concept_hierarchy(model, words=paths, method=method, kind=found.kind)
            rows[method] = other.agreement().value, between_halves(other), other.structure.found
        rows["final distances"] = ranked_agreement(-found.distances[-1].numpy(), found), None, None
        rows["cosine, best layer"] = best_cosine(hf, tokenizer, found), None, None
        print(pd.DataFrame(rows.values(), rows, ["agreement", "ρ of halves", "structure"]).round(3), flush=True)


def structure(options: Namespace) -> None:
    model, *_ = load(options)
    for name, words in OWN.items():
        print(name, read(model, words.split(), name, options).structure, flush=True)


def some_words(count: int) -> list[str]:
    """Everyday words of one token or several: ours, then GPT-2's vocabulary."""
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokens = tokenizer.convert_ids_to_tokens(range(5_000, 30_000))
    words = [token[1:] for token in tokens if token[0] == "Ġ" and token[1:].isascii() and token[1:].islower()]
    return list(dict.fromkeys([*OWN["things"].split(), *OWN["common animals"].split(), *words]))[:count]


def plain_distances(hf: Any, tokenizer: Any, context: str, words: Sequence[str], bos: int) -> torch.Tensor:
    """One batched pass over the prompts for each cut, with logits for the last token alone."""
    filled = [fill_in(context, word) for word in words]
    rows = [[bos, *tokenizer.encode(each.text)] for each in filled]
    width, blocks = max(map(len, rows)), getattr(hf.base_model, "h", None) or hf.base_model.layers
    tokens = torch.tensor([row + [bos] * (width - len(row)) for row in rows])
    mask = torch.ones(len(rows), 1, width, width, dtype=torch.bool).tril()
    for row, each in enumerate(filled):
        start, end = (1 + len(tokenizer.encode(each.text[:at].rstrip())) for at in each.spans[0])
        mask[row, 0, end:, start:end] = False

    def hide(_: object, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"attention_mask": mask}

    found = []
    for cut in range(len(blocks)):
        later = [getattr(block, "attn", None) or block.self_attn for block in blocks[cut + 1 :]]
        handles = [module.register_forward_pre_hook(hide, with_kwargs=True) for module in later]
        states = hf.base_model(tokens, use_cache=False).last_hidden_state
        for handle in handles:
            handle.remove()
        logs = hf.lm_head(states[range(len(rows)), [len(row) - 1 for row in rows]]).log_softmax(-1)
        products = logs.exp() @ (logs - logs[0]).T
        found.append(products.diagonal()[:, None] + products.diagonal() - products - products.T)
    return torch.stack(found)


def some_contexts(count: int) -> list[str]:
    return [CONTEXTS["noun"][len(CONTEXTS["noun"]) * step // count] for step in range(count)]


def speed(options: Namespace) -> None:
    """The whole call against the distances alone. Both sides are warmed up on three words."""
    model, hf, tokenizer = load(options)
    words, contexts = some_words(options.words or 200), some_contexts(options.contexts)
    for chosen, templates in ((words[:3], contexts[:1]), (words, contexts)):
        start = time.perf_counter()
        found = mc.concept_hierarchy(model, templates, chosen)
        middle = time.perf_counter()
        plain = sum(plain_distances(hf, tokenizer, each, found.words, found.tokens[0]) for each in templates)
        ours, theirs = middle - start, time.perf_counter() - middle
    error = (plain / len(contexts) - found.distances).abs().max()
    print(
        f"{found.settings}\n{ours:.1f} s against {theirs:.1f} s: {theirs / ours:.2f}×. Largest difference {error:.1e}"
    )


def memory(options: Namespace) -> None:
    """With the figure, the summary and `distances`."""
    model, *_ = load(options)
    words, contexts = some_words(options.words or 2_000), some_contexts(options.contexts)
    mc.concept_hierarchy(model, contexts[:1], words[:2])

    def work() -> None:
        found = mc.concept_hierarchy(model, contexts, words)
        print(found.settings, found.distances.shape, found.plot(), found.summary()[:80], sep="\n")

    print(f"{peak_extra_bytes(work) / 1e9:.2f} GB above the model")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (agreement, structure, speed, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--shuffled", action="store_true", help="shuffle the entries of every weight")
    parser.add_argument("--width", type=int, help="use a random model of this width, with the same depth and tokens")
    parser.add_argument("--sets", nargs="+", default=["bless", "essli"], choices=["bless", "essli"])
    parser.add_argument("--per-class", type=int, default=4)
    parser.add_argument("--words", type=int)
    parser.add_argument("--contexts", type=int, default=12, choices=range(1, 13))
    parser.add_argument("--keep", type=Path)
    arguments = parser.parse_args()
    with torch.no_grad():
        parts[arguments.part](arguments)
