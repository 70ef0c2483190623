"""The figures on ablation and patching in docs/claims-heads.md.

    python benchmarks/head_interventions.py ablation MODEL SCORES WORDS
    python benchmarks/head_interventions.py patching MODEL SCORES WORDS

SCORES is a file from `mindcraft heads --save`, and WORDS the folder of Todd et al.'s translation lists. An answer is
right if each of its tokens is the likeliest one, given the right tokens before it.
"""

import json
import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import typer
from head_lenses import overlap, show
from torch import Tensor

import mindcraft_tl as mc
from mindcraft_tl.heads.copying import mid_prompt
from mindcraft_tl.model.matmul import fast_matmul

app = typer.Typer(add_completion=False)


def dictionary(folder: Path, languages: Sequence[str]) -> list[dict[str, str]]:
    """Words that each language spells unlike English, so that copying cannot pass for translating."""
    lists = {
        language: {
            row["input"]: row["output"] for row in json.loads((folder / f"english-{language.lower()}.json").read_text())
        }
        for language in languages
    }
    words = sorted(set.intersection(*map(set, lists.values())))
    entries = [{language: lists[language][word] for language in languages} | {"English": word} for word in words]
    return [
        entry
        for entry in entries
        if all(entry[each].isalpha() and overlap(entry["English"], entry[each].lower()) < 0.5 for each in languages)
    ]


def two_lists(model: Any, titles: Sequence[str], rows: Sequence[Sequence[str]]) -> tuple[Tensor, list[slice]]:
    """The tokens of two numbered lists, and where each word of the second lies."""
    tokens, spans = [model.tokenizer.bos_token_id], []
    for column, title in enumerate(titles):
        tokens += model.tokenizer.encode("\n" * column + f"{title}:", add_special_tokens=False)
        for number, row in enumerate(rows, 1):
            tokens += mid_prompt(model, f"\n{number}.")
            word = mid_prompt(model, f" {row[column]}")
            spans.append(slice(len(tokens), len(tokens) + len(word)))
            tokens += word
    return torch.tensor(tokens), spans[len(rows) :]


def guesses(model: Any, tokens: Tensor, hooks: Sequence[Any]) -> Tensor:
    """The likeliest token at each position, given those before it."""
    return model.run_with_hooks(tokens[None], fwd_hooks=hooks)[0].argmax(-1).roll(1).cpu()


def head_sets(scores: Path, k: int | None, draws: int) -> dict[str, Any]:
    heads = mc.HeadScores.load(scores)
    tops = {kind: heads.top(kind, k) for kind in ("concept", "token")}
    print(f"{len(tops['token'])} heads a set, {len(set(tops['concept']) & set(tops['token']))} in both")
    return tops | {f"random {seed}": heads.random(k, seed, tops["concept"] + tops["token"]) for seed in range(draws)}


@app.command()
def ablation(name: str, scores: Path, words: Path, k: int | None = None, lists: int = 8) -> None:
    """Right answers among the last eight of lists of ten, with each set of heads mean-ablated."""
    model, rng, entries = mc.load(name), random.Random(0), dictionary(words, ["French"])
    pieces = sorted({entry["English"][:3] for entry in entries})
    tasks: dict[str, list[tuple[Tensor, list[slice]]]] = {"translation": [], "nonsense copying": []}
    for _ in range(lists):
        pairs = [(entry["French"], entry["English"]) for entry in rng.sample(entries, 10)]
        tasks["translation"].append(two_lists(model, ["In French", "In English"], pairs))
        nonsense = [["".join(rng.sample(pieces, 2))] * 2 for _ in range(10)]
        tasks["nonsense copying"].append(two_lists(model, ["The list", "The same list again"], nonsense))
    counts: dict[str, Counter[str]] = {}
    with torch.no_grad(), fast_matmul(model):
        for label, heads in ({"none": None} | head_sets(scores, k, 3)).items():
            hooks, counts[label] = mc.ablate_heads(model, heads) if heads else [], Counter()
            for task, prompts in tasks.items():
                for tokens, spans in prompts:
                    said = guesses(model, tokens, hooks)
                    counts[label][task] += sum(said[span].equal(tokens[span]) for span in spans[2:])
    print(f"Right answers of {8 * lists}")
    show(pd.DataFrame(counts).T)


@app.command()
def patching(name: str, scores: Path, words: Path, k: int | None = None, trials: int = 24) -> None:
    """Patch the heads, just before the last answer, from one pair of languages into a list in another pair."""
    model, rng, sets = mc.load(name), random.Random(0), head_sets(scores, k, 1)
    entries = dictionary(words, ["French", "German", "Spanish"])
    entries = sorted(entries, key=lambda entry: sum(len(mid_prompt(model, f" {word}")) for word in entry.values()))[
        :200
    ]

    def prompt(languages: Sequence[str], listed: Sequence[dict[str, str]]) -> tuple[Tensor, Tensor]:
        rows = [[entry[language] for language in languages] for entry in listed]
        tokens, spans = two_lists(model, [f"In {language}" for language in languages], rows)
        return tokens[: spans[-1].start], tokens[spans[-1]]

    for origin, goal in (("Spanish French", "German English"), ("French English", "English Spanish")):
        counts: dict[str, Counter[str]] = {label: Counter() for label in ("asked directly", "none", *sets)}
        for concept in rng.sample(entries, trials):
            others = rng.sample([entry for entry in entries if not set(entry.values()) & set(concept.values())], 9)
            source, source_answer = prompt(origin.split(), [*others[:4], concept])
            target, own_answer = prompt(goal.split(), others[4:])
            direct, answer = prompt(goal.split(), [*others[4:-1], concept])
            with torch.no_grad(), fast_matmul(model):
                runs = {"asked directly": (direct, []), "none": (target, [])}
                for label, heads in sets.items():
                    runs[label] = target, mc.patch_heads(model, heads, source, -1, len(target) - 1)
                for label, (tokens, hooks) in runs.items():
                    said = guesses(model, torch.cat([tokens, answer]), hooks)[len(tokens) :]
                    counts[label]["patched concept"] += said.equal(answer)
                    counts[label]["starts the list's own answer"] += bool(said[0] == own_answer[0])
                    counts[label]["starts the source's answer"] += bool(said[0] == source_answer[0])
        print(f"From {origin.replace(' ', '-')} into {goal.replace(' ', '-')}, of {trials}")
        show(pd.DataFrame(counts).T)


if __name__ == "__main__":
    app()
