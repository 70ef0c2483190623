"""How far a "firm" verdict can be believed, and what verdicts cost.

    python benchmarks/verdicts.py calibration [--method NAME]... [--model NAME]... [--texts N] [--keep FOLDER]
    python benchmarks/verdicts.py calibration --development   on the pairs and contexts that the rule was set on
    python benchmarks/verdicts.py speed

Each pair gets its verdict on the bare text. Its tree is then built again behind contexts that `verdicts` does not try.
A branch stays if it is within one layer there; one that vanishes does not. Pairs with no branch are not counted.
"""

import json
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from zlib import crc32

import numpy as np
import pandas as pd
import typer
from keeping import kept
from scipy.stats import bootstrap
from timing import MODELS, print_table, race

import mindcraft_tl as mc
from mindcraft_tl.model.setup import Setup

HERE = Path(__file__).parent
MATERIAL = json.loads((HERE / "verdicts.json").read_text())
METHODS = ("paper", "stable", "causal", "read")
app = typer.Typer()


def measure(model: object, method: str, text: str, pairs: str, contexts: list[str]) -> pd.DataFrame:
    """A row for each pair, with its verdict and its layer behind each context."""
    tree = mc.concept_tree(model, text, pairs, method=method)
    behind = tree.scoring.layers(Setup(model), [pair.behind(each) for each in contexts for pair in tree.prompt_pairs])
    layers = np.array(behind, dtype=float).reshape(len(contexts), -1)
    frame = mc.verdicts(model, tree, n=0).to_frame()
    return frame.assign(method=method, text=text, **{f"context {index}": each for index, each in enumerate(layers)})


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
def calibration(
    method: list[str] | None = None,
    model: list[str] | None = None,
    texts: int | None = None,
    development: bool = False,
    keep: Path | None = None,
) -> None:
    """`texts` takes only the first so many."""
    swaps, contexts = MATERIAL["evaluation"], MATERIAL["evaluation contexts"]
    if development:
        swaps, contexts = json.loads((HERE / "pairs.json").read_text())["tuning"], MATERIAL["development contexts"]
    frames = []
    for name in model or MODELS:
        loaded, short = mc.load(name, device="cpu"), name.split("/")[-1]
        for each, text in product(method or METHODS, list(swaps)[:texts]):
            work = partial(measure, loaded, each, text, swaps[text], contexts)
            frames.append(kept(keep, f"{short}, {each}, {crc32(text.encode()):08x}", work).assign(model=short))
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
            paper, causal = (mc.concept_tree(model, prompt, pairs, method=each) for each in ("paper", "causal"))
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
