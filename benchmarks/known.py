"""Every method against the truth: published circuits of GPT-2, and circuits planted in GPT-2 and SmolLM2-135M.

    python benchmarks/known.py [published | heads | planted | prediction]... [--keep FOLDER] [--data FOLDER]
    python benchmarks/known.py published --method read --method "read, answers" --no-prefixes

A method names the block `layer - lag`. It is right if that block is among the true ones, and wrong if it names none.
On published circuits only solved prompts count: those where both texts, with no prefix, prefer their own answer.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
import typer
from keeping import kept
from known_tasks import PLANTED_LAYERS, PREFIXES, Task, open_ended, public_tasks, written, written_tasks
from planted import Plant, check, plant_in
from scipy.stats import binomtest, rankdata
from timing import MODELS, print_table
from transformers import AutoModelForCausalLM, AutoTokenizer

import mindcraft_tl as mc
from mindcraft_tl.base.pairs import PromptPair
from mindcraft_tl.base.tokens import shared_prefix, shared_suffix
from mindcraft_tl.model.read import ask, encode
from mindcraft_tl.model.setup import Setup
from mindcraft_tl.trees.effects import NAMED
from mindcraft_tl.trees.method import PRESETS
from mindcraft_tl.trees.scores import first_below

METHODS = (*PRESETS, "causal", "causal, answers", "read", "read, answers")
DATA = Path(__file__).parents[2] / "shared" / "data" / "patching"
Row = dict[str, str]


@cache
def plain(name: str) -> Setup:
    return Setup(mc.load(name, device="cpu"))


@cache
def planted(name: str | Path, packed: bool = True) -> tuple[Any, Plant, Setup]:
    """The package would run a model with foreign code a prompt at a time. `packed` makes it take its usual route."""
    hf = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    plant = plant_in(hf)
    model = mc.load(hf, tokenizer=AutoTokenizer.from_pretrained(name))
    with patch("mindcraft_tl.model.setup.wrappers_among", return_value={}) if packed else nullcontext():
        setup = Setup(model)
    assert setup.hooked != packed
    return hf, plant, setup


def blocks_named(setup: Setup, pairs: Sequence[PromptPair], methods: Sequence[str] = METHODS) -> pd.DataFrame:
    """For each pair, the block that each method names, or NaN; with the effect, and whether the pair is solved."""
    frame, measured = pd.DataFrame(index=range(len(pairs))), {}
    for name in methods:
        method, answered = NAMED[name.removesuffix(", answers")], name.endswith(", answers")
        if (key := (method.measures, answered)) not in measured:
            asked = pairs if answered else [replace(pair, answers=None) for pair in pairs]
            measured[key] = method.measure(setup, method.encode(setup, asked))
        frame[name] = np.array(first_below(method.scores(measured[key]), method.tau), float) - method.lag
        if method.takes_answers:
            column = "solved" if answered else "effect"
            frame[column] = measured[key].to_frame()[column]
    return frame


def rate(hits: pd.Series) -> str:
    """With Wilson's 95 % interval."""
    if hits.empty:
        return "–"
    low, high = binomtest(int(hits.sum()), len(hits)).proportion_ci(method="wilson")
    return f"{100 * hits.mean():.0f} ({100 * low:.0f}–{100 * high:.0f})"


def percent(hits: Any) -> str:
    return f"{100 * np.mean(hits):.0f}" if np.size(hits) else "–"


def steadiness(blocks: pd.DataFrame) -> Row:
    """Of the prompts that have a block with no prefix. `blocks` has a column for each prefix."""
    named = blocks.dropna(subset="")
    moved = named.drop(columns="").sub(named[""], axis=0).abs().to_numpy()
    return {"same behind a prefix": percent(moved == 0), "within one": percent(moved <= 1)}


def by_word(setup: Setup, pairs: Sequence[PromptPair]) -> dict[tuple[range, int], list[int]]:
    """The pairs that one plant serves, by the word's positions and the last token's. Lengths must be equal."""
    groups = defaultdict(list)
    for index, (text, other) in enumerate(pair.tokens for pair in encode(setup, pairs)):
        if len(text) == len(other):
            start = shared_prefix(text, other)
            spaced = start > 0 and setup.label(text[start - 1]) == " "  # a space that is a token goes with its word
            word = range(start - spaced, len(text) - shared_suffix(text, other))
            groups[word, len(text) - 1].append(index)
    return groups


@torch.no_grad()
def masked_effects(pairs: Sequence[PromptPair]) -> pd.DataFrame:
    """The mean effect on the answers, by plain passes, when only the blocks up to each can read the word."""
    hf, plant, setup = planted(MODELS[0])
    rows, plant.direct = [], False
    for (plant.word, plant.last), members in by_word(setup, pairs).items():
        some = ask(setup, [pairs[index] for index in members])
        tokens = torch.tensor([prompt for pair in some for prompt in pair.tokens])
        answers = torch.tensor([[*map(setup.continuation, pair.answers)] for pair in some]).view(len(some), 2)
        for block in range(setup.shape.n_layers):
            plant.layers = range(block + 1)
            logits = hf(tokens, logits_to_keep=1).logits[:, -1]
            metric = logits.gather(1, answers.repeat_interleave(2, 0)).diff().view(-1, 2)
            rows += [{"block": block, "effect": effect} for effect in metric.diff().flatten().tolist()]
    return pd.DataFrame(rows)


def masked_span(effects: pd.DataFrame) -> range:
    """The blocks over which that effect goes from ¼ to ¾ of the whole."""
    means = effects.groupby("block").effect.mean().to_numpy()
    first, last = (int(np.argmax(means / means[-1] > level)) for level in (0.25, 0.75))
    return range(first, last + 1)


def measure_task(task: Task, methods: Sequence[str], prefix: str) -> pd.DataFrame:
    return blocks_named(plain(MODELS[0]), [pair.behind(prefix) for pair in task.pairs], methods)


def published(keep: Path | None, data: Path, methods: Sequence[str], prefixes: Sequence[str]) -> Iterator[Row]:
    for task in (*written_tasks(), *public_tasks(data)):
        usable = [name for name in methods if not name.startswith("read") or all(pair.after for pair in task.pairs)]
        if not usable:  # nothing reads a word that ends the prompt
            continue
        measured = usable if any(name.endswith("answers") for name in usable) else [*usable, "causal, answers"]
        frames = {
            prefix: kept(keep, f"{task.name}, {measured}, {number}", partial(measure_task, task, measured, prefix))
            for number, prefix in enumerate(("", *prefixes))
        }
        truth = task.truth or masked_span(kept(keep, f"{task.name}, masked", partial(masked_effects, task.pairs)))
        solved = frames[""].solved.astype(bool)
        for method in usable:
            blocks = pd.DataFrame({prefix: frame[method] for prefix, frame in frames.items()})
            bare = blocks.loc[solved, ""]
            yield {
                "task": task.name,
                "truth": f"{truth[0]} to {truth[-1]}",
                "solved": f"{solved.sum()} of {len(solved)}",
                "method": method,
                "right": rate(bare.isin(truth)),
                "no layer": percent(bare.isna()),
                "blocks named": f"{bare.min():.0f} to {bare.max():.0f}" if bare.count() else "–",
                "right, with the unsolved": percent(blocks[""].isin(truth)),
                "right behind a prefix": percent(blocks[solved].drop(columns="").isin(truth).to_numpy()),
            } | steadiness(blocks[solved])


def head_shares(pairs: Sequence[PromptPair]) -> pd.DataFrame:
    texts, others = [pair.text for pair in pairs], [pair.counterfactual for pair in pairs]
    flow = mc.concept_flow(plain(MODELS[0]).model, texts, others, components="words", words=[-1], rows="roles")
    names = [f"{layer}.{head}" for layer, head in np.ndindex(flow.word_heads.shape[1:])]
    shares = flow.each["word_heads"][:, -1].flatten(1).numpy()
    frame = pd.DataFrame(shares, columns=names).assign(effect=flow.each["effects"])
    pooled = np.average(frame[names], axis=0, weights=frame.effect)
    assert np.allclose(pooled, flow.word_heads[-1].flatten(), atol=1e-4), "The flow's mean is not the one resampled."
    return frame


def heads(keep: Path | None) -> Iterator[Row]:
    """At the last token of the two indirect-object tasks, with no answers."""
    for task in written_tasks()[:2]:
        true = [f"{layer}.{head}" for layer, head in task.heads]
        frame = kept(keep, f"{task.name}, heads at the last token", partial(head_shares, task.pairs))
        shares, effects = frame.drop(columns="effect"), frame.effect.to_numpy()
        counts = np.random.default_rng(0).multinomial(len(frame), [1 / len(frame)] * len(frame), 2000)
        pooled, resampled = effects @ shares / effects.sum(), (counts * effects) @ shares
        found = [each.rank(axis=1, ascending=False)[true].le(6).all(axis=1) for each in (resampled, shares)]
        yield {
            "task": task.name,
            "top six": ", ".join(f"{head} ({share:.2f})" for head, share in pooled.nlargest(6).items()),
            "lowest two": ", ".join(f"{head} ({share:.2f})" for head, share in pooled.nsmallest(2).items()),
            "published among them": f"{pooled.nlargest(6).index.isin(true).sum()} of {len(true)}",
            "all, in resamples": percent(found[0]),
            "all, in one prompt": rate(found[1]),
        }


def measure_planted(
    hf: Any, plant: Plant, setup: Setup, pairs: Sequence[PromptPair], layer: int, direct: bool, methods: Sequence[str]
) -> pd.DataFrame:
    """`direct` lets only the last token read the word. Each plant is checked before it is measured."""
    frames, plant.layers, plant.direct = [], {layer}, direct
    for (plant.word, plant.last), members in by_word(setup, pairs).items():
        some = [pairs[index] for index in members]
        check(hf, plant.word, layer, *setup.tokens(some[0].prompts))
        frames.append(blocks_named(setup, some, methods).assign(index=members))
    assert sum(map(len, frames)) == len(pairs), "A swap changes the prompt's length."
    return pd.concat(frames).assign(truth=layer)


def measure_plants(name: str, direct: bool, methods: Sequence[str]) -> pd.DataFrame:
    hf, plant, setup = planted(name)
    pairs, layers = written("planted"), PLANTED_LAYERS[setup.shape.n_layers]
    return pd.concat(measure_planted(hf, plant, setup, pairs, layer, direct, methods) for layer in layers)


def plants(keep: Path | None, methods: Sequence[str]) -> Iterator[Row]:
    for readers, direct in (("every later token", False), ("the last token", True)):
        for name in MODELS:
            short = name.split("/")[1]
            frame = kept(keep, f"{short}, {readers}, {list(methods)}", partial(measure_plants, name, direct, methods))
            for method in methods:
                late = frame.set_index("truth")[method] - frame.truth.to_numpy()
                yield {
                    "readers": readers,
                    "model": short,
                    "method": method,
                    "right": rate(late == 0),
                    "by planted layer": ", ".join(percent(each == 0) for _, each in late.groupby("truth")),
                    "early": percent(late < 0),
                    "late": percent(late > 0),
                    "no layer": percent(late.isna()),
                }


def partial_rho(table: np.ndarray) -> float:
    """Spearman's ρ of the first two columns, with the ranks of the others regressed out of both."""
    ranks = rankdata(table, axis=0)
    controls = np.column_stack([np.ones(len(ranks)), ranks[:, 2:]])
    rest = ranks[:, :2] - controls @ np.linalg.lstsq(controls, ranks[:, :2])[0]
    return float(np.corrcoef(rest.T)[0, 1])


def with_interval(frame: pd.DataFrame, columns: list[str]) -> str:
    """A 95 % bootstrap interval over whole texts, since the swaps of one text are not independent."""
    texts, random = [each[columns].to_numpy(float) for _, each in frame.groupby("text")], np.random.default_rng(0)
    draws = random.integers(len(texts), size=(2000, len(texts)))
    low, high = np.percentile([partial_rho(np.concatenate([texts[i] for i in draw])) for draw in draws], [2.5, 97.5])
    return f"{partial_rho(np.concatenate(texts)):.2f} ({low:.2f} to {high:.2f})"


def measure_open_ended(name: str) -> pd.DataFrame:
    setup, pairs = plain(name), open_ended()
    frame = blocks_named(setup, pairs, [*PRESETS, "causal"])
    frame = frame.fillna(dict.fromkeys(PRESETS, setup.shape.n_layers))  # inseparable ranks last
    distances = [-1 - setup.token_before(pair.text, len(pair.text) - pair.after) for pair in pairs]
    return frame.assign(text=[pair.text for pair in pairs], distance=distances)


def prediction(keep: Path | None) -> Iterator[Row]:
    for name in MODELS:
        short = name.split("/")[1]
        frame = kept(keep, f"{short}, open-ended", partial(measure_open_ended, name)).dropna(subset="causal")
        for method in PRESETS:
            yield {
                "model": short,
                "swaps": str(len(frame)),
                "method": method,
                "ρ with the causal layer": with_interval(frame, [method, "causal"]),
                "given the distance": with_interval(frame, [method, "causal", "distance"]),
                "given distance and effect": with_interval(frame, [method, "causal", "distance", "effect"]),
            }


def main(
    parts: Annotated[list[str] | None, typer.Argument()] = None,
    method: list[str] | None = None,
    prefixes: bool = True,
    keep: Path | None = None,
    data: Path = DATA,
) -> None:
    if unknown := set(method or ()) - set(METHODS):
        raise typer.BadParameter(f"There is no method {unknown.pop()!r}. Choose from {METHODS}.")
    tables = {
        "published": published(keep, data, method or METHODS, PREFIXES if prefixes else ()),
        "heads": heads(keep),
        "planted": plants(keep, method or METHODS),
        "prediction": prediction(keep),
    }
    if unknown := set(parts or ()) - tables.keys():
        raise typer.BadParameter(f"There is no part {unknown.pop()!r}. Choose from {', '.join(tables)}.")
    for part in parts or tables:
        print_table(list(tables[part]))


if __name__ == "__main__":
    typer.run(main)
