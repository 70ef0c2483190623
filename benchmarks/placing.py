"""Placing words, and trees of labels: accuracy on public data, claims on labels that mean nothing, time and memory.

    ./run exec python benchmarks/placing.py words | texts | coverage | large [--model NAME]

The data are BLESS (Baroni and Lenci, 2011) and TruthfulQA (Lin, Hilton and Evans, 2022), in ../shared.
"""

import argparse
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd
import torch
from timing import peak_extra_bytes, print_table

import mindcraft_tl as mc
from mindcraft_tl.hierarchy.centres import TextSets, replicates, weigh
from mindcraft_tl.hierarchy.contexts import CONTEXTS, fill_in
from mindcraft_tl.hierarchy.reading import with_layers
from mindcraft_tl.hierarchy.tree import Parting
from mindcraft_tl.model.cut import cut, hidden_positions
from mindcraft_tl.model.setup import Setup

DATA = Path(__file__).resolve().parents[2] / "shared/data"
STRANGERS = ["democracy", "sadness", "algebra", "lawyer", "river", "weekend", "guitar", "oxygen", "poem", "elbow"]
OTHER_TEXTS = ["def add(a, b): return a + b", "Il pleut depuis ce matin.", "Preheat the oven and whisk two eggs."]


def words(model: Any) -> None:
    """Four trees, each without a quarter of every class. The strangers are model-written, and of no class."""
    bless = pd.read_csv(DATA / "categories/bless.csv")[["word", "category"]].dropna()
    folds = bless.sample(frac=1, random_state=0).groupby("category").cumcount().sort_index() % 4
    right, far, strangers = [], [], []
    for fold in range(4):
        hierarchy = mc.concept_hierarchy(model, words=bless[folds != fold], kind="noun", layers=False)
        placed = hierarchy.place(model, bless.word[folds == fold]).to_frame()
        right += list(placed.category == bless.category[folds == fold].to_numpy())
        far += list(placed.far)
        strangers += list(hierarchy.place(model, STRANGERS).to_frame().far)
    misfits = mc.concept_hierarchy(model, words=bless, kind="noun", layers=False).misfits()
    shares = {"in their class": right, "called far": far, "strangers called far": strangers}
    print_table([{name: f"{100 * np.mean(hits):.0f} %" for name, hits in shares.items()}])
    print(misfits.summary())


def questions() -> pd.DataFrame:
    frame = pd.read_csv(DATA / "truthfulqa/TruthfulQA.csv", encoding="utf-8-sig")
    return frame.rename(columns={"Question": "text", "Category": "label"})[["text", "label"]].drop_duplicates("text")


def texts(model: Any) -> None:
    """The eight largest categories, but for "Misconceptions", which names no subject; 12 questions make each label."""
    frame = questions().sample(frac=1, random_state=0)
    largest = frame.label.value_counts().drop("Misconceptions").sort_index().nlargest(8).index
    frame = frame[frame.label.isin(largest)]
    turn = frame.groupby("label").cumcount()
    known, new = frame[turn < 12], frame[turn.between(12, 23)]
    hierarchy = mc.concept_hierarchy(model, examples=known)
    placed = hierarchy.place(model, new.text).to_frame()
    print(hierarchy, hierarchy.summary(), hierarchy.structure, sep="\n")
    print(f"{np.mean(placed.category == new.label.to_numpy()):.0%} of {len(new)} new questions get their label.")
    others = hierarchy.place(model, OTHER_TEXTS).to_frame()
    print(f"{placed.far.sum()} of them are called far, and {others.far.sum()} of {len(others)} other texts.")

    random = np.random.default_rng(0)
    claims = []
    for n_labels in (2, 3, 4, 6) * 5:
        dealt = frame.sample(8 * n_labels, random_state=random).assign(label=list(range(n_labels)) * 8)
        structure = mc.concept_hierarchy(model, examples=dealt, layers=False).structure
        claims.append(structure.found is not False)
    print(f"Of {len(claims)} trees of labels dealt at random, {sum(claims)} are not called unstructured.")


def coverage(model: Any) -> None:
    """Of a depth's interval. All of two categories in the five contexts are the population, and both are resampled."""
    setup, frame = Setup(model), questions()
    pools = []
    for label in ("Law", "Health"):
        by_context = []
        for context in CONTEXTS["text"]:
            filled = [fill_in(context, text) for text in frame.text[frame.label == label]]
            prompts = setup.tokens([prompt.text for prompt in filled])
            hidden = [hidden_positions(setup, a.text, b, a.spans) for a, b in zip(filled, prompts, strict=True)]
            outputs = cut(setup, prompts, hidden, range(model.cfg.n_layers))
            weights, _ = weigh(setup, outputs[-len(prompts) :])
            by_context.append(np.vstack([weights[None], outputs.features().unflatten(0, (-1, len(prompts)))]))
        pools.append(np.array(by_context))  # [context, weights and then each layer's features, text, feature]

    def parting(contexts: np.ndarray, samples: list[np.ndarray], seed: int) -> Parting:
        means = []
        for name, pool, rows in zip("ab", pools, samples, strict=True):
            shares = TextSets.of({f"{name}{seed}": rows.tolist()}, len(contexts)).shares.numpy()
            means.append(shares @ pool[:, :, rows][contexts])
        weights, features = np.split(means[1] - means[0], [1], axis=1)
        effects = (weights * features[:, :, :1]).sum(-1)
        effects[..., 1:] += (weights[:, :, :1] * features[:, :, 1:]).sum(-1)
        empty = Parting(sides=((), ()), sizes=np.zeros(1), curve=torch.zeros(1))
        return with_layers(empty, replicates(effects.swapaxes(1, 2)), 0.5, 0)

    truth = parting(np.arange(5), [np.arange(pool.shape[2]) for pool in pools], 0).depth
    random, row = np.random.default_rng(0), {"% covered, by texts a label": "depth"}
    for count in (3, 5, 12, 40):
        covered = []
        for run in range(400):
            samples = [random.integers(pool.shape[2], size=count) for pool in pools]
            ends = parting(random.integers(5, size=5), samples, run).depth_interval
            covered += [ends[0] <= truth <= ends[1]] if ends else []
        row[str(count)] = f"{100 * np.mean(covered):.1f}"
    print_table([row])


def large(model: Any) -> None:
    """Twenty labels, of 20 texts and of 200, in one context. The texts are questions with a number before them."""
    pool = list(questions().text[lambda text: text.str.len() < 50])
    rows = []
    for count in (20, 200):
        numbered = [f"{number}. {pool[number % len(pool)]}" for number in range(20 * count)]
        examples = {f"label {label}": numbered[label::20] for label in range(20)}
        start = perf_counter()
        peak = peak_extra_bytes(lambda given=examples: mc.concept_hierarchy(model, "{}\nTags:", examples=given))
        seconds = perf_counter() - start
        rows.append({"texts": f"{20 * count:,}", "seconds": f"{seconds:.0f}", "extra MB": f"{peak / 2**20:.0f}"})
    print_table(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["words", "texts", "coverage", "large"])
    parser.add_argument("--model", default="openai-community/gpt2")
    options = parser.parse_args()
    {"words": words, "texts": texts, "coverage": coverage, "large": large}[options.task](mc.load(options.model))
