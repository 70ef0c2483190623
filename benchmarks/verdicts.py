"""How far a "firm" verdict can be believed, and what verdicts cost.

    python benchmarks/verdicts.py calibration                 about fifteen minutes of one core
    python benchmarks/verdicts.py calibration --development   on the pairs and contexts that the rule was set on
    python benchmarks/verdicts.py speed

Each pair gets its verdict on the bare text. Its tree is then built again behind contexts that `verdicts` does not try.
A branch stays if it is within one layer there; one that vanishes does not. Pairs with no branch are not counted.
"""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import typer
from scipy.stats import bootstrap
from timing import MODELS, print_table, race

import mindcraft_tl as mc
from mindcraft_tl.model.engine.setup import Setup
from mindcraft_tl.trees.scores import first_below

HERE = Path(__file__).parent
MATERIAL = json.loads((HERE / "verdicts.json").read_text())
app = typer.Typer()


def trees_of(model: object, text: str, pairs: str) -> list[mc.ConceptTree]:
    paper = mc.concept_tree(model, text, pairs)
    return [paper, paper.rescore(method="stable"), mc.concept_tree(model, text, pairs, method="causal")]


def layers_behind(model: object, trees: list[mc.ConceptTree], contexts: list[str]) -> Iterator[np.ndarray]:
    """For each tree, [context, pair], with NaN for no branch. One pass gives the scores of every preset."""
    setup, traces = Setup(model), {}
    pairs = [pair.behind(context) for context in contexts for pair in trees[0].text_pairs]
    for method in (tree.scoring for tree in trees):
        if method.site not in traces:
            traces[method.site] = method.measure(setup, method.contrasts(setup, pairs))
        layers = first_below(method.scores(traces[method.site]), method.tau)
        yield np.array(layers, dtype=float).reshape(len(contexts), -1)


def measure(name: str, texts: dict[str, str], contexts: list[str]) -> Iterator[pd.DataFrame]:
    """A row for each method and pair, with its verdict and its layer behind each context."""
    model = mc.load(name, device="cpu")
    for text, pairs in texts.items():
        trees = trees_of(model, text, pairs)
        for tree, behind in zip(trees, layers_behind(model, trees, contexts), strict=True):
            layers = {f"context {index}": each for index, each in enumerate(behind)}
            frame = mc.verdicts(model, tree, n=0).to_frame()
            yield frame.assign(model=name.split("/")[1], method=tree.method, text=text, **layers)


def share(hits: pd.Series, among: pd.Series, texts: pd.Series) -> str:
    """With a 95 % interval from resampling whole texts."""
    sums = pd.DataFrame({"hits": hits * among, "among": among}).groupby(texts).sum().to_numpy(float).T
    if not among.any():
        return "none"

    def ratio(top: np.ndarray, bottom: np.ndarray) -> float:
        return top.sum() / bottom.sum() if bottom.any() else np.nan

    draws = bootstrap(tuple(sums), ratio, paired=True, method="percentile", random_state=0).bootstrap_distribution
    low, high = 100 * np.nanquantile(draws, [0.025, 0.975])
    return f"{100 * ratio(*sums):.0f} % ({low:.0f}–{high:.0f})"


def score(rows: pd.DataFrame) -> Iterator[dict[str, str]]:
    for (model, method), every in rows.groupby(["model", "method"], sort=False):
        branches = every[every.branch_layer.notna()]
        moves = branches.filter(like="context ").astype(float).sub(branches.branch_layer.astype(float), axis=0)
        stays, firm = (moves.abs() <= 1).mean(axis=1), branches.verdict == "firm"
        yield {
            "model": str(model),
            "method": str(method),
            "branches": f"{len(branches)} of {len(every)}",
            "firm": str(firm.sum()),
            "firm ones stay": share(stays, firm, branches.text),
            "the others stay": share(stays, ~firm, branches.text),
            "always stay": str((stays == 1).sum()),
            "of those, called firm": share(firm, stays == 1, branches.text),
        }


@app.command()
def calibration(development: bool = False, save: Path | None = None) -> None:
    texts, contexts = MATERIAL["evaluation"], MATERIAL["evaluation contexts"]
    if development:
        texts, contexts = json.loads((HERE / "pairs.json").read_text())["tuning"], MATERIAL["development contexts"]
    frames = []
    for frame in (frame for name in MODELS for frame in measure(name, texts, contexts)):
        frames.append(frame)
        if save:
            pd.concat(frames).to_csv(save, index=False)
    print_table(list(score(pd.concat(frames, ignore_index=True))))


@app.command()
def speed(rounds: int = 3) -> None:
    text, six = next(iter(MATERIAL["evaluation"].items()))
    longer = " ".join(list(MATERIAL["evaluation"])[7:13:4]) + f" {text}"
    cases = {
        "1 pair": (text, six.split()[0]),
        "6 pairs": (text, six),
        "6 pairs, a longer text": (longer, six),
        "30 pairs": (text, [(word, other) for word in text.split()[1:11] for other in ("red", "mice", "took")]),
    }
    rows = []
    for name in MODELS:
        model = mc.load(name, device="cpu")
        for case, (prompt, pairs) in cases.items():
            paper, _, causal = trees_of(model, prompt, pairs)
            work = {
                "tree": partial(mc.concept_tree, model, prompt, pairs, method="causal"),
                "paper": partial(mc.verdicts, model, paper),
                "causal": partial(mc.verdicts, model, causal),
            }
            times = race({key: lambda each=each: each().to_frame() for key, each in work.items()}, rounds)
            ratios = {f"verdicts, {key}": f"{times[key] / times['tree']:.1f}×" for key in ("paper", "causal")}
            rows.append({"model": name.split("/")[1], "tree": case, "causal tree": f"{times['tree']:.2f} s"} | ratios)
    print_table(rows)


if __name__ == "__main__":
    app()
