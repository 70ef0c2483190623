"""The six scenarios as Concept Trees, against two plain ways of reading the same values.

    python benchmarks/trees.py            the Bridge
    python benchmarks/trees.py --hooked   HookedTransformer (needs TransformerLens 3.9)
    python benchmarks/trees.py --memory   500 pairs on one prompt

Our time covers tokenising, the pass, the paths and the scores. The others' covers tokenising and the pass alone.
"""

import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import typer
from timing import MODELS, peak_extra_bytes, print_table, race, seconds
from transformers import AutoModel, AutoTokenizer

import mindcraft_tl as mc

SCENARIOS = json.loads((Path(__file__).parents[1] / "nbs/tutorials/scenarios.json").read_text())["scenarios"].values()
PROMPTS = [[s["text"], *(mc.Swap(*pair.split("/")).apply(s["text"]) for pair in s["pairs"])] for s in SCENARIOS]


def trees(model: Any) -> list[torch.Tensor]:
    return [mc.concept_tree(model, s["text"], s["pairs"], prepend_bos=False).scores for s in SCENARIOS]


@torch.no_grad()
def cache_loop(model: Any) -> None:
    for texts in PROMPTS:
        for text in texts:
            model.run_with_cache(text, prepend_bos=False, names_filter=lambda name: name.endswith("hook_v"))


@torch.no_grad()
def padded_batches(body: Any, tokenizer: Any) -> None:
    for texts in PROMPTS:
        body(**tokenizer(texts, return_tensors="pt", padding=True), use_cache=False)


def speed(name: str, hooked: bool, rounds: int) -> dict[str, str]:
    if hooked:
        from transformer_lens import HookedTransformer

        model = HookedTransformer.from_pretrained_no_processing(name.removeprefix("openai-community/"), device="cpu")
    else:
        model = mc.load(name, device="cpu")
    body, tokenizer = AutoModel.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token

    first = seconds(lambda: trees(model))
    contenders = {
        "trees": lambda: trees(model),
        "run_with_cache loop": lambda: cache_loop(model),
        "padded batch": lambda: padded_batches(body, tokenizer),
    }
    times = race(contenders, rounds)
    ours = times.pop("trees")
    row = {"model": name, "class": type(model).__name__, "first call": f"{first:.2f} s", "warm": f"{ours:.2f} s"}
    return row | {other: f"{time:.2f} s ({time / ours:.2f}×)" for other, time in times.items()}


def memory(name: str) -> dict[str, str]:
    model, text = mc.load(name, device="cpu"), PROMPTS[0][0]
    with torch.no_grad():
        model(text)  # weights are mapped from disk, and count as resident only once read
    pairs, took = [("58", str(age)) for age in range(100, 600)], []
    extra = peak_extra_bytes(lambda: took.append(seconds(lambda: mc.concept_tree(model, text, pairs).head_scores)))
    return {"model": name, "500 pairs": f"{took[0]:.0f} s", "peak above the loaded model": f"{extra / 1e9:.2f} GB"}


def main(hooked: bool = False, measure_memory: bool = typer.Option(False, "--memory"), rounds: int = 5) -> None:
    if measure_memory:
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
            print_table(list(fresh.map(memory, MODELS)))
    else:
        print_table([speed(name, hooked, rounds) for name in (MODELS[:1] if hooked else MODELS)])


if __name__ == "__main__":
    typer.run(main)
