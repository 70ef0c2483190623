"""The figures on ablation and patching in docs/claims.md.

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
from mindcraft_tl.model.text import Prompter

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
            tokens += Prompter(model).continuation(f"\n{number}.")
            word = Prompter(model).continuation(f" {row[column]}")
            spans.append(slice(len(tokens), len(tokens) + len(word)))
            tokens += word
    return torch.tensor(tokens), spans[len(rows) :]


def predictions(model: Any, tokens: Tensor, hooks: Sequence[Any]) -> Tensor:
    """Log-probabilities for each position's token, given those before it."""
    return model.run_with_hooks(tokens[None], fwd_hooks=hooks)[0].log_softmax(-1).roll(1, 0)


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
    with torch.no_grad():
        for label, heads in ({"none": None} | head_sets(scores, k, 3)).items():
            hooks, counts[label] = mc.ablate_heads(model, heads) if heads else [], Counter()
            for task, prompts in tasks.items():
                for tokens, spans in prompts:
                    said = predictions(model, tokens, hooks).argmax(-1)
                    counts[label][task] += sum(said[span].equal(tokens[span]) for span in spans[2:])
    print(f"Right answers of {8 * lists}")
    show(pd.DataFrame(counts).T)


@app.command()
def patching(name: str, scores: Path, words: Path, k: int | None = None, trials: int = 24) -> None:
    """Patch the heads, just before the last answer, from a Spanish-French list into a German-English one."""
    model, rng, sets = mc.load(name), random.Random(0), head_sets(scores, k, 1)
    entries = dictionary(words, ["French", "German", "Spanish"])
    entries.sort(key=lambda entry: sum(len(Prompter(model).continuation(f" {word}")) for word in entry.values()))
    entries = entries[:200]  # short words are common ones, which a small model knows

    def prompt(languages: Sequence[str], listed: Sequence[dict[str, str]]) -> tuple[Tensor, Tensor]:
        rows = [[entry[language] for language in languages] for entry in listed]
        tokens, spans = two_lists(model, [f"In {language}" for language in languages], rows)
        return tokens[: spans[-1].start], tokens[spans[-1]]

    origin, goal, rows = ["Spanish", "French"], ["German", "English"], []
    for concept in rng.sample(entries, trials):
        others = rng.sample([entry for entry in entries if not set(entry.values()) & set(concept.values())], 9)
        source, source_answer = prompt(origin, [*others[:4], concept])
        target, own_answer = prompt(goal, others[4:])
        direct, answer = prompt(goal, [*others[4:-1], concept])
        runs = {"none": (target, []), "asked directly": (direct, [])}
        runs |= {label: (target, mc.patch_heads(model, sets[label], source, -1, len(target) - 1)) for label in sets}
        found = {}
        for label, (tokens, hooks) in runs.items():
            with torch.no_grad():
                log_probs = predictions(model, torch.cat([tokens, answer]), hooks)[len(tokens) :]
            said, found[label] = log_probs.argmax(-1), float(log_probs.gather(1, answer[:, None]).sum())
            starts = [bool(said[0] == each[0]) for each in (own_answer, source_answer)]
            rows.append((label, said.equal(answer), *starts, found[label] - found["none"]))
    counted = ["the concept in English", "starts the list's own answer", "starts the source's French answer"]
    groups = pd.DataFrame(rows, columns=["heads", *counted, "rise"]).groupby("heads", sort=False)
    print(f"Answers of {trials}, and the rise in the log-probability of the concept in English")
    show(groups[counted].sum().join(groups["rise"].agg(["mean", "sem"])))


if __name__ == "__main__":
    app()
