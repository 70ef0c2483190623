"""The figures on heads and lenses in docs/claims.md.

    python benchmarks/head_lenses.py induction
    python benchmarks/head_lenses.py analogies MODEL SCORES QUESTIONS   word2vec's questions-words.txt
    python benchmarks/head_lenses.py sweeps MODEL SCORES QUESTIONS
    python benchmarks/head_lenses.py likeness MODEL SCORES WORDS        the folder of Todd et al.'s word lists

SCORES is a file from `mindcraft heads --model MODEL --save SCORES`.
"""

import json
import random
from difflib import SequenceMatcher
from pathlib import Path

import pandas as pd
import torch
import typer
from scipy.stats import mannwhitneyu

import mindcraft_tl as mc

app = typer.Typer(add_completion=False)
INDUCTION = [(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)]
CAPITALS = "capital-common-countries"
PREFIXES = {
    CAPITALS: "Last year we flew to ",
    "family": "I had lunch with my ",
    "gram5-present-participle": "The next word is ",
    "gram7-past-tense": "The next word is ",
}


def show(frame: pd.DataFrame) -> None:
    print(frame.to_string(float_format="{:.3f}".format), end="\n\n", flush=True)


@app.command()
def induction(seeds: int = 4) -> None:
    """The place, from 1, of each of GPT-2's known induction heads among its token heads."""
    model, rows = mc.load("openai-community/gpt2"), {}
    for seed in range(seeds):
        scores = mc.find_heads(model, seed, n_concept=2)
        for metric in ("logprob", "prob"):
            order = scores.rescore(metric).top("token", 144)
            rows[metric, seed] = {f"{layer}.{head}": order.index((layer, head)) + 1 for layer, head in INDUCTION}
    show(pd.DataFrame(rows).T.sort_index())


@app.command()
def analogies(name: str, scores: Path, questions: Path) -> None:
    """Held-out accuracy of each lens on four tasks."""
    model, heads = mc.load(name), mc.HeadScores.load(scores)
    lenses = heads.lenses(model) | {"concept by prob": mc.lens(model, heads.rescore("prob").top("concept"))}
    del lenses["random"]  # each lens has its own controls
    result = mc.analogies(model, questions, lenses, list(PREFIXES), PREFIXES, controls=5)
    best = result.best().drop(columns=["rank", "candidates"]).set_index(["task", "lens"])
    flattered = result.to_frame().groupby(["task", "lens"])["accuracy"].max()
    show(best.assign(best_layer=flattered, without_query=result.best(False)["accuracy"].to_numpy()))


@app.command()
def sweeps(name: str, scores: Path, questions: Path) -> None:
    """Held-out accuracy on capitals against the concept lens's rank, and against its number of heads."""
    model, heads = mc.load(name), mc.HeadScores.load(scores)
    whole = mc.lens(model, heads.top("concept"))
    lenses = {f"rank {rank}": whole.low_rank(rank) for rank in (8, 16, 32, 64, 128, 256, 512)}
    lenses |= {f"{k} heads": mc.lens(model, heads.top("concept", k)) for k in (1, 2, 4, 8, 16, 32, 64, 128)}
    best = mc.analogies(model, questions, lenses, CAPITALS, PREFIXES).best()
    show(best.set_index("lens")[["accuracy", "se", "random_accuracy"]])


def overlap(a: str, b: str) -> float:
    return SequenceMatcher(None, a, b).ratio()


def triples(folder: Path, count: int) -> list[tuple[str, ...]]:
    """Words with a synonym and an antonym that are spelled differently, a look-alike, and a word drawn at random.

    The look-alike is the word of the lists that is nearest in spelling and starts differently, so it is rarely kin.
    """
    synonyms, antonyms = (
        {row["input"]: row["output"] for row in json.loads((folder / f"{name}.json").read_text())}
        for name in ("synonym", "antonym")
    )
    known = sorted(word for word in {*synonyms, *antonyms} if word.isalpha() and word.islower())
    rng, found = random.Random(0), []
    for word in rng.sample(known, len(known)):
        kin = [synonyms.get(word, word), antonyms.get(word, word)]
        if kin[0] != kin[1] and all(each.isalpha() and overlap(word, each) < 0.4 for each in kin):
            others = [
                each for each in known if each[0] != word[0] and word not in each and each not in word + "".join(kin)
            ]
            alike = max(others, key=lambda each: overlap(word, each))
            if overlap(word, alike) >= 0.75:
                found.append((word, *kin, alike, rng.choice([each for each in others if each != alike])))
        if len(found) == count:
            break
    return found


@app.command()
def likeness(name: str, scores: Path, words: Path, count: int = 60) -> None:
    """A tree through each lens, for synonyms, antonyms, look-alikes and random words."""
    model, kinds = mc.load(name), ["synonym", "antonym", "look-alike", "random"]
    lenses, sets = mc.HeadScores.load(scores).lenses(model), triples(words, count)
    print(len(sets), "words, such as", *sets[:6], sep="\n")
    trees = [
        mc.lens_tree(model, f"Now consider {word}", [mc.Swap(word, other) for other in others], lenses)
        for word, *others in sets
    ]
    means = {lens: torch.stack([tree.scores[lens].mean(1) for tree in trees]) for lens in lenses}
    means["concept - token"] = means["concept"] - means["token"]
    rows = {}
    for lens, each in means.items():
        rows[lens] = dict(zip(kinds, each.mean(0).tolist(), strict=True))
        rows[lens]["largest se"] = float(each.std(0).max()) / len(each) ** 0.5
        for a, b in ((0, 2), (0, 1), (2, 3)):
            rows[lens][f"AUC {kinds[a]} > {kinds[b]}"] = mannwhitneyu(each[:, a], each[:, b]).statistic / len(each) ** 2
    show(pd.DataFrame(rows).T)
    apart = {lens: [[at is not None for at in tree.branch_layers[lens].values()] for tree in trees] for lens in lenses}
    print("Share that fall below τ at some layer")
    show(pd.DataFrame({lens: pd.DataFrame(each, columns=kinds).mean() for lens, each in apart.items()}).T)


if __name__ == "__main__":
    app()
