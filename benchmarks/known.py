"""Every method against the truth: published circuits of GPT-2, and circuits planted in GPT-2 and SmolLM2-135M.

    python benchmarks/known.py [published | heads | planted | prediction]... [--keep FOLDER] [--data FOLDER]

A method names the block `layer - lag`. It is right if that block is among the true ones, and wrong if it names none.
On published circuits only solved prompts count: those where both texts, with no prefix, prefer their own answer.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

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
from mindcraft_tl.base.tokens import Contrast, shared_prefix, shared_suffix
from mindcraft_tl.model.engine.setup import Setup
from mindcraft_tl.trees.arrivals import causal_columns
from mindcraft_tl.trees.methods import NAMED, PRESETS
from mindcraft_tl.trees.scores import first_below
from mindcraft_tl.trees.traces import TextPair

CAUSAL, ANSWERED = NAMED["causal"], "causal, answers"
METHODS = (*PRESETS, "causal", ANSWERED)
DATA = Path(__file__).parents[2] / "shared" / "data" / "patching"
Row = dict[str, str]


@cache
def plain(name: str) -> Setup:
    return Setup(mc.load(name, device="cpu"))


@cache
def planted(name: str | Path) -> tuple[Any, Plant, Setup]:
    hf = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    plant = plant_in(hf)
    return hf, plant, Setup(mc.load(hf, tokenizer=AutoTokenizer.from_pretrained(name)))


def blocks_named(setup: Setup, pairs: Sequence[TextPair]) -> pd.DataFrame:
    """For each pair, the block that each method names, or NaN; and the causal measurement's other columns."""
    values = PRESETS["paper"].measure(setup, PRESETS["paper"].contrasts(setup, pairs))
    scores = {name: each.scores(values) for name, each in PRESETS.items()}
    asked = [replace(pair, answers=None) for pair in pairs] + [pair for pair in pairs if pair.answers]
    trace = CAUSAL.measure(setup, CAUSAL.contrasts(setup, asked))
    scores |= dict(zip(("causal", ANSWERED), CAUSAL.scores(trace).split(len(pairs)), strict=False))
    methods = NAMED | {ANSWERED: CAUSAL}
    blocks = {name: np.array(first_below(each, methods[name].tau), float) for name, each in scores.items()}
    columns = causal_columns(trace)
    frame = pd.DataFrame({name: each - methods[name].lag for name, each in blocks.items()})
    return frame.join(columns.drop(columns="solved")).assign(solved=columns.solved.array[-len(pairs) :])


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


def by_word(contrasts: Sequence[Contrast]) -> dict[tuple[range, int], list[int]]:
    """The contrasts that one plant serves, by the word's positions and the last token's. Lengths must be equal."""
    groups = defaultdict(list)
    for index, each in enumerate(contrasts):
        text, other = each.text, each.counterfactual
        if len(text) == len(other):
            word = range(shared_prefix(text, other), len(text) - shared_suffix(text, other))
            groups[word, len(text) - 1].append(index)
    return groups


@torch.no_grad()
def masked_effects(pairs: Sequence[TextPair]) -> pd.DataFrame:
    """The mean effect on the answers, by plain passes, when only the blocks up to each can read the word."""
    hf, plant, setup = planted(MODELS[0])
    contrasts, rows, plant.reader = CAUSAL.contrasts(setup, pairs), [], None
    for (plant.word, _), members in by_word(contrasts).items():
        some = [contrasts[index] for index in members]
        tokens = torch.tensor([prompt for each in some for prompt in (each.text, each.counterfactual)])
        answers = torch.tensor([[token for (token,) in each.answers] for each in some]).repeat_interleave(2, 0)
        for block in range(setup.shape.n_layers):
            plant.layers = range(block + 1)
            metric = hf(tokens, logits_to_keep=1).logits[:, -1].gather(1, answers).diff().view(-1, 2)
            rows += [{"block": block, "effect": effect} for effect in metric.diff().flatten().tolist()]
    return pd.DataFrame(rows)


def masked_span(effects: pd.DataFrame) -> range:
    """The blocks over which that effect goes from ¼ to ¾ of the whole."""
    means = effects.groupby("block").effect.mean().to_numpy()
    first, last = (int(np.argmax(means / means[-1] > level)) for level in (0.25, 0.75))
    return range(first, last + 1)


def measure_task(task: Task) -> pd.DataFrame:
    return pd.concat(
        blocks_named(plain(MODELS[0]), [pair.behind(prefix) for pair in task.pairs]).reset_index().assign(prefix=prefix)
        for prefix in ("", *PREFIXES)
    )


def published(keep: Path | None, data: Path) -> Iterator[Row]:
    for task in (*written_tasks(), *public_tasks(data)):
        frame = kept(keep, task.name, partial(measure_task, task))
        truth = task.truth or masked_span(kept(keep, f"{task.name}, masked", partial(masked_effects, task.pairs)))
        solved = frame[frame.prefix == ""].set_index("index").solved.astype(bool)
        for method in METHODS:
            blocks = frame.pivot(index="index", columns="prefix", values=method)
            bare, everyone, blocks = blocks.loc[solved, ""], blocks[""], blocks[solved]
            yield {
                "task": task.name,
                "truth": f"{truth[0]} to {truth[-1]}",
                "solved": f"{solved.sum()} of {len(solved)}",
                "method": method,
                "right": rate(bare.isin(truth)),
                "no layer": percent(bare.isna()),
                "blocks named": f"{bare.min():.0f} to {bare.max():.0f}" if bare.count() else "–",
                "right, with the unsolved": percent(everyone.isin(truth)),
                "right behind a prefix": percent(blocks.drop(columns="").isin(truth).to_numpy()),
            } | steadiness(blocks)


def head_shares(pairs: Sequence[TextPair]) -> pd.DataFrame:
    texts, others = [pair.text for pair in pairs], [pair.counterfactual for pair in pairs]
    flow = mc.concept_flow(plain(MODELS[0]).model, texts, others, components=True, rows="roles")
    names = [f"{layer}.{head}" for layer, head in np.ndindex(flow.heads.shape)]
    frame = pd.DataFrame(flow.each["heads"].flatten(1).numpy(), columns=names).assign(effect=flow.each["effects"])
    pooled = np.average(frame[names], axis=0, weights=frame.effect)
    assert np.allclose(pooled, flow.heads.flatten(), atol=1e-4), "The flow's mean is not the one that is resampled."
    return frame


def heads(keep: Path | None) -> Iterator[Row]:
    """On the two indirect-object tasks, with no answers."""
    for task in written_tasks()[:2]:
        true = [f"{layer}.{head}" for layer, head in task.heads]
        frame = kept(keep, f"{task.name}, heads, causal", partial(head_shares, task.pairs))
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
    hf: Any, plant: Plant, setup: Setup, pairs: Sequence[TextPair], layer: int, direct: bool
) -> pd.DataFrame:
    """`direct` lets only the last token read the word. Each plant is checked before it is measured."""
    contrasts, frames = CAUSAL.contrasts(setup, pairs), []
    for (word, last), members in by_word(contrasts).items():
        plant.word, plant.layers, plant.reader = word, {layer}, last if direct else None
        check(hf, word, layer, contrasts[members[0]].text, contrasts[members[0]].counterfactual)
        frames.append(blocks_named(setup, [pairs[index] for index in members]).assign(index=members))
    assert sum(map(len, frames)) == len(pairs), "A swap changes the prompt's length."
    return pd.concat(frames).assign(truth=layer)


def measure_plants(name: str, direct: bool) -> pd.DataFrame:
    hf, plant, setup = planted(name)
    layers = PLANTED_LAYERS[setup.shape.n_layers]
    return pd.concat(measure_planted(hf, plant, setup, written("planted"), layer, direct) for layer in layers)


def plants(keep: Path | None) -> Iterator[Row]:
    for readers in ("the last token", "every later token"):
        for name in MODELS:
            short = name.split("/")[1]
            frame = kept(keep, f"{short}, {readers}", partial(measure_plants, name, readers == "the last token"))
            for method in METHODS:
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
    frame = blocks_named(setup, pairs).fillna(dict.fromkeys(PRESETS, setup.shape.n_layers))  # inseparable ranks last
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
    parts: Annotated[list[str] | None, typer.Argument()] = None, keep: Path | None = None, data: Path = DATA
) -> None:
    tables = {
        "published": published(keep, data),
        "heads": heads(keep),
        "planted": plants(keep),
        "prediction": prediction(keep),
    }
    if unknown := set(parts or ()) - tables.keys():
        raise typer.BadParameter(f"There is no part {unknown.pop()!r}. Choose from {', '.join(tables)}.")
    for part in parts or tables:
        print_table(list(tables[part]))


if __name__ == "__main__":
    typer.run(main)
