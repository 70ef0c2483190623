"""The six scenarios as Concept Trees, against the floor and against other ways of reading the same values.

    python benchmarks/trees.py            the Bridge
    python benchmarks/trees.py --hooked   HookedTransformer (needs TransformerLens 3.9)
    python benchmarks/trees.py --plain    against a padded batch alone, with oneDNN off on both sides
    python benchmarks/trees.py --memory   500 pairs on one prompt

Our time covers tokenising, the pass, the paths and the scores.
"""

import json
from collections import Counter
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import typer
from floor import floor_seconds, products
from peers import cache_loop, nnsight_batches, padded_batches, plain_body
from timing import (
    ALL_MODELS,
    MODELS,
    empty_spectra_cache,
    in_fresh_process,
    peak_extra_bytes,
    print_table,
    race,
    seconds,
)

import mindcraft_tl as mc

SCENARIOS = json.loads((Path(__file__).parents[1] / "nbs/tutorials/scenarios.json").read_text())["scenarios"].values()
PROMPTS = [[s["text"], *(mc.Swap(*pair.split("/")).apply(s["text"]) for pair in s["pairs"])] for s in SCENARIOS]


def trees(model: Any) -> list[tuple[Any, torch.Tensor]]:
    made = (mc.concept_tree(model, s["text"], s["pairs"], prepend_bos=False) for s in SCENARIOS)
    return [(tree.tokens, tree.scores) for tree in made]


def speed(name: str, hooked: bool, rounds: int) -> dict[str, str]:
    peers = {"padded batch": partial(padded_batches, *plain_body(name), PROMPTS)}
    if hooked:
        from transformer_lens import HookedTransformer

        model = HookedTransformer.from_pretrained_no_processing(name.removeprefix("openai-community/"), device="cpu")
    else:
        from nnsight import TransformersModel

        model = mc.load(name, device="cpu")
        traced = TransformersModel(name, task="text-generation", dtype=torch.float32, dispatch=True)
        peers["nnsight"] = partial(nnsight_batches, traced, PROMPTS)

    first = seconds(partial(trees, model))
    peers["`run_with_cache` loop"] = partial(cache_loop, model, list(chain(*PROMPTS)))
    times = race({"trees": partial(trees, model)} | peers, rounds)
    ours = times.pop("trees")
    floor = floor_seconds(sum((products(model.cfg, tokens) for tokens, _ in trees(model)), Counter()))
    row = {"model": name, "class": type(model).__name__, "first call": f"{first:.2f} s", "warm": f"{ours:.2f} s"}
    row |= {other: f"{time / ours:.2f}×" for other, time in times.items()}
    return row | {"floor": f"{floor:.2f} s", "warm ÷ floor": f"{ours / floor:.2f}"}


def without_onednn(name: str, rounds: int) -> dict[str, str]:
    """Both sides have the same matrix products, so only the rest of the work differs."""
    model, body = mc.load(name, device="cpu"), plain_body(name)
    with torch.backends.mkldnn.flags(enabled=False):
        times = race({"trees": partial(trees, model), "batch": partial(padded_batches, *body, PROMPTS)}, rounds)
    return {"model": name, "warm": f"{times['trees']:.2f} s", "padded batch": f"{times['batch'] / times['trees']:.2f}×"}


def memory(name: str) -> dict[str, str]:
    model, text = mc.load(name, device="cpu"), PROMPTS[0][0]
    with torch.no_grad():
        model(text)  # weights are mapped from disk, and count as resident only once read
    pairs, took = [("58", str(age)) for age in range(100, 600)], []
    extra = peak_extra_bytes(lambda: took.append(seconds(lambda: mc.concept_tree(model, text, pairs).head_scores)))
    return {"model": name, "500 pairs": f"{took[0]:.0f} s", "peak above the loaded model": f"{extra / 1e9:.2f} GB"}


def main(
    hooked: bool = False, plain: bool = False, measure_memory: bool = typer.Option(False, "--memory"), rounds: int = 5
) -> None:
    with empty_spectra_cache():
        if measure_memory:
            print_table([in_fresh_process(memory, name) for name in MODELS])
        elif plain:
            print_table([without_onednn(name, rounds) for name in MODELS])
        else:
            print_table([speed(name, hooked, rounds) for name in (MODELS[:1] if hooked else ALL_MODELS)])


if __name__ == "__main__":
    typer.run(main)
