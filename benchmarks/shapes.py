"""Trees, lines and rings: the verdicts on planted shapes, on real lists and on untrained models, and their cost.

./run exec python benchmarks/shapes.py planted [--seeds 20]
./run exec python benchmarks/shapes.py real [--model NAME]
./run exec python benchmarks/shapes.py nulls [--model NAME]
./run exec python benchmarks/shapes.py speed

`real` and `nulls` read BLESS (Baroni and Lenci, 2011) from ../shared. The other lists are model-written.
"""

import argparse
import calendar
import sys
from argparse import Namespace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from timing import race
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import mindcraft_tl as mc
from mindcraft_tl.hierarchy.reading import Reading
from mindcraft_tl.hierarchy.shape import ShapeFit, judge_shape
from mindcraft_tl.hierarchy.structure import FAMILIAR
from mindcraft_tl.hierarchy.tree import pairs_between, support_in

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))
from planted_shapes import TRUTH, planted_gaps  # noqa: E402

BLESS = ROOT.parent / "shared/data/categories/bless.csv"
LISTS = {
    "months": " ".join(calendar.month_name),
    "weekdays": " ".join(calendar.day_name),
    "1 to 20": " ".join(map(str, range(1, 21))),
    "one to twelve": "one two three four five six seven eight nine ten eleven twelve",
    "1980 to 2003": " ".join(map(str, range(1980, 2004))),
    "colours": "red orange yellow green blue purple pink brown black white grey",
    # The lists above were seen while the rule was made, in GPT-2 and SmolLM2-135M. Those below were not.
    "30 to 59": " ".join(map(str, range(30, 60))),
    "1900 to 2010": " ".join(map(str, range(1900, 2011, 10))),
    "ordinals": "first second third fourth fifth sixth seventh eighth ninth tenth",
    "countries": "France Spain Italy Germany China Japan Korea Vietnam Brazil Peru Chile Mexico Kenya Nigeria Ghana",
}
FIRST_SEED = 1_000  # the levels were set on lower ones


def confusion(rows: list[dict[str, object]], by: str | list[str]) -> pd.DataFrame:
    """The percentage of each verdict."""
    shares = pd.DataFrame(rows).groupby(by, sort=False)["verdict"].value_counts(normalize=True)
    return (100 * shares).unstack(fill_value=0).round().astype(int)


def planted(options: Namespace) -> None:
    rows = []
    seeds = range(FIRST_SEED, FIRST_SEED + options.seeds)
    for kind, n_words, noise, seed in product(TRUTH, (12, 24, 60), (0.3, 0.7, 1.1), seeds):
        gaps, _ = planted_gaps(kind, n_words, noise, seed)
        verdict = judge_shape(gaps, np.ones(n_words, int)).shape
        rows.append({"planted": kind, "words": n_words, "noise": noise, "verdict": str(verdict)})
    for by in (["planted", "words"], ["planted", "noise"]):
        print(confusion(rows, by).to_string(), end="\n\n")
    print("From 12 words, and up to a noise of 0.7:")
    print(confusion([row for row in rows if row["words"] >= 12 and row["noise"] <= 0.7], "planted"))


def fit_of(hierarchy: mc.ConceptHierarchy) -> ShapeFit:
    fit = judge_shape(hierarchy.measurement.gaps, np.array(hierarchy.lengths))
    return fit.given(hierarchy.structure.found, hierarchy.structure.familiarity >= FAMILIAR)


def real(options: Namespace) -> None:
    model = mc.load(options.model, device="cpu")
    measure = partial(mc.concept_hierarchy, model, layers=False)
    hierarchies = {name: measure(words=words.split(), kind="name") for name, words in LISTS.items()}
    hierarchies["months as nouns"] = measure(words=LISTS["months"].split(), kind="noun")
    hierarchies["everyday"] = measure(words=ROOT / "nbs/tutorials/everyday.csv", kind="noun")
    bless = hierarchies["BLESS"] = measure(words=BLESS, kind="noun")
    for name, hierarchy in hierarchies.items():
        fit = fit_of(hierarchy)
        if fit.tree is None:
            print(f"{name}: {fit.shape} (too few words to fit)")
            continue
        fits = f"tree {fit.tree:.2f}, line {fit.line:.2f}, ring {fit.ring:.2f}"
        order = [hierarchy.words[number] for number in fit.order]
        print(f"{name}: {fit.shape} ({fits}; familiarity {hierarchy.structure.familiarity:.1f})", *order)

    random = np.random.default_rng(0)
    rows = []
    for n_words, _ in product((12, 16, 24), range(100)):
        chosen = np.sort(random.permutation(len(bless.words))[:n_words])
        pairs = np.unique(pairs_between(chosen, chosen, len(bless.words)))
        verdict = judge_shape(bless.measurement.gaps[:, pairs], np.array(bless.lengths)[chosen]).shape
        rows.append({"random words of BLESS": n_words, "verdict": str(verdict)})
    print(confusion(rows, "random words of BLESS"))


def nulls(options: Namespace) -> None:
    """Made-up words in a trained model, and the lists in untrained ones."""
    model = mc.load(options.model, device="cpu")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    config = AutoConfig.from_pretrained(options.model, num_hidden_layers=2)
    random = np.random.default_rng(0)
    starts = "bl", "fl", "sn", "tr", "pl", "z", "dr", "v", "gl", "th"
    made_up = list(map("".join, product(starts, "aeiou", ("rp", "nth", "sket", "mbo", "lch"))))
    rows = []

    def judge(case: str, judged: object, words: list[str]) -> None:
        hierarchy = mc.concept_hierarchy(judged, words=words, kind="noun", layers=False)
        alone = judge_shape(hierarchy.measurement.gaps, np.array(hierarchy.lengths)).shape
        rows.append({"case": case, "by the gaps alone": str(alone), "verdict": str(fit_of(hierarchy).shape)})

    for seed in range(options.seeds):
        judge("made-up words", model, random.choice(made_up, 12, replace=False).tolist())
        if seed % len(LISTS) == 0:
            torch.manual_seed(seed)
            untrained = mc.load(AutoModelForCausalLM.from_config(config), tokenizer=tokenizer, device="cpu")
        judge("untrained", untrained, list(LISTS.values())[seed % len(LISTS)].split())
    print(pd.DataFrame(rows).value_counts().sort_index())


def speed(options: Namespace) -> None:
    """Beside the resampling of the tree, which every hierarchy does too."""
    for n_words in (30, 200):
        gaps, _ = planted_gaps("ring", n_words, 0.5, 0)
        resample = partial(support_in, Reading.join(gaps.mean(0)), gaps, Reading.join)
        times = race({"shape": partial(judge_shape, gaps, np.ones(n_words, int)), "support": resample}, rounds=3)
        print(f"{n_words} words: {times['shape']:.3f} s, {times['shape'] / times['support']:.2f} of the resampling")
    gaps, _ = planted_gaps("ring", 2_000, 0.5, 0)
    times = race({"shape": partial(judge_shape, gaps, np.ones(2_000, int))}, rounds=3)
    print(f"2,000 words: {times['shape']:.3f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (planted, real, nulls, speed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    with torch.no_grad():
        parts[arguments.part](arguments)
