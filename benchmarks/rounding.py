"""Below what effect the shares and `arrives` are rounding noise, in each dtype, against the same model in float64.

    python benchmarks/rounding.py [--keep FOLDER]

Real swaps seldom have effects small enough, so each swap of one token is also diluted: a spare row of the embedding
gets the word moved a fraction of the way to its replacement. The answers are the text's two likeliest next tokens.

A swap's error is that of its worst share. It goes as c / effect with answers, and as c / √effect without, since that
effect is quadratic in the change. The floor is where the median c gives an error of ¼; above "sound", nine c in ten
give less than 0.1.
"""

import json
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
import typer
from keeping import kept
from scipy.stats import bootstrap
from timing import MODELS, print_table
from torch.nn.functional import linear
from transformers import AutoModelForCausalLM, AutoTokenizer

import mindcraft_tl as mc
from mindcraft_tl.base.pairs import PromptPair
from mindcraft_tl.base.swaps import parse_pairs
from mindcraft_tl.model.read import predict
from mindcraft_tl.model.setup import Setup
from mindcraft_tl.trees.effects import CAUSAL
from mindcraft_tl.trees.scores import first_below

TEXTS = json.loads(Path(__file__).with_name("pairs.json").read_text())["held out"]
DTYPES = ("float32", "float16", "bfloat16", "rounded")  # the last is float32 with products in bfloat16
DILUTIONS = {"mild": (-2.5, 0), "strong": (-6.5, -2.5)}  # powers of ten; 16 bits cannot hold the strong ones


@cache
def material(name: str) -> tuple[list[tuple[str, PromptPair]], torch.Tensor]:
    """Real and diluted swaps, and the embedding that they need."""
    model = mc.load(name, device="cpu")
    setup, table, random = Setup(model), model.W_E.detach().double(), np.random.default_rng(0)
    pairs = [PromptPair.swapped(text, swap) for text, swaps in TEXTS.items() for swap in parse_pairs(swaps)]
    real = CAUSAL.encode(setup, pairs)
    likeliest = predict(setup, [each.tokens[0] for each in real]).topk(2).indices.tolist()
    used = {token for each in real for token in each.tokens[0] + each.tokens[1]}
    spare, found = (token for token in reversed(range(len(table))) if token not in used), []
    for pair, best in zip(real, likeliest, strict=True):
        text, other = pair.tokens
        found.append(("real", pair := replace(pair, answers=tuple(map(setup.label, best)))))
        places = [pos for pos, (ours, theirs) in enumerate(zip(text, other, strict=False)) if ours != theirs]
        if len(text) == len(other) and len(places) == 1:
            for kind, powers in DILUTIONS.items():
                pos, token = places[0], next(spare)
                table[token] = table[text[pos]].lerp(table[other[pos]], 10 ** random.uniform(*powers))
                found.append((kind, replace(pair, tokens=(text, (*text[:pos], token, *text[pos + 1 :])))))
    return found, table


def setup_in(name: str, dtype: str) -> Setup:
    hf = AutoModelForCausalLM.from_pretrained(name, dtype="float32" if dtype == "rounded" else dtype)
    hf.get_input_embeddings().weight = torch.nn.Parameter(material(name)[1].to(hf.dtype))  # the unembedding stays
    return Setup(mc.load(hf, tokenizer=AutoTokenizer.from_pretrained(name))).but(rounded=dtype == "rounded")


def quick_linear(x: torch.Tensor, *weights: torch.Tensor | None) -> torch.Tensor:
    """Half products are summed in float32 and rounded once. A CPU without kernels for that takes far longer."""
    if x.dtype.itemsize > 2:
        return linear(x, *weights)
    return linear(x.float(), *(each if each is None else each.float() for each in weights)).to(x.dtype)


def measure(name: str, dtype: str) -> pd.DataFrame:
    cases = [
        (index, kind, replace(pair, answers=answers))
        for index, (kind, pair) in enumerate(material(name)[0])
        if kind != "strong" or dtype in ("float64", "float32")
        for answers in (None, pair.answers)
    ]
    indices, kinds, pairs = zip(*cases, strict=True)
    with (
        patch("mindcraft_tl.model.effect.effect_floor", return_value=0),
        patch("torch.nn.functional.linear", quick_linear),
    ):
        found = CAUSAL.measure(setup_in(name, dtype), pairs)
    frame = pd.DataFrame({"swap": indices, "kind": kinds, "answered": [bool(each.answers) for each in pairs]})
    return frame.assign(effect=found.effects.tolist(), shares=found.shares.tolist())


def errors(found: pd.DataFrame, exact: pd.DataFrame) -> pd.DataFrame:
    """By the effect as measured, since that is all that a user has."""
    both = found[found.effect != 0].merge(exact, on=["swap", "kind", "answered"], suffixes=("", "_exact"))
    ours, theirs = (torch.tensor(np.stack(both[column])) for column in ("shares", "shares_exact"))
    layers = [np.array(first_below(1 - each, CAUSAL.tau), float) for each in (ours, theirs)]
    return both.assign(
        effect=both.effect.abs(), error=(ours - theirs).abs().amax(1).numpy(), moved=abs(layers[0] - layers[1])
    )


def summary(frame: pd.DataFrame, power: float) -> dict[str, str]:
    """c is fitted to the swaps whose effect is right within a factor of two."""
    fitted = frame[(frame.effect / frame.effect_exact.abs()).between(0.5, 2)]
    c = (fitted.error * fitted.effect**power).to_numpy()
    floor, sound = (np.median(c) / 0.25) ** (1 / power), (np.quantile(c, 0.9) / 0.1) ** (1 / power)
    low, high = bootstrap((c,), np.median, method="percentile", random_state=0).confidence_interval
    zones = frame.groupby(pd.cut(frame.effect, [0, floor, sound, np.inf]), observed=False).moved
    real = frame[frame.kind == "real"].effect
    return {
        "floor": f"{floor:.1e} ({(low / 0.25) ** (1 / power):.1e} to {(high / 0.25) ** (1 / power):.1e})",
        "sound": f"{sound:.1e}",
        **{
            f"same layer, {zone}": f"{(moved == 0).sum()} of {len(moved)}"
            for zone, (_, moved) in zip(("below the floor", "between", "sound"), zones, strict=True)
        },
        "real swaps below the floor": f"{(real < floor).mean():.0%}",
        "real swaps sound": f"{(real > sound).mean():.0%}",
    }


def main(keep: Path | None = None) -> None:
    rows = []
    for name in MODELS:
        short = name.split("/")[1]
        exact, *others = (kept(keep, f"{short} {each}", partial(measure, name, each)) for each in ("float64", *DTYPES))
        for dtype, found in zip(DTYPES, others, strict=True):
            for answered, frame in errors(found, exact).groupby("answered"):
                about = {"model": short, "dtype": dtype, "answers": "yes" if answered else "no"}
                rows.append(about | summary(frame, 1 if answered else 0.5))
    print_table(rows)


if __name__ == "__main__":
    typer.run(main)
