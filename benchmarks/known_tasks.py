"""The prompts and the truth that benchmarks/known.py holds each method against. Do not tune them to results."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from mindcraft_tl.base.pairs import PromptPair
from mindcraft_tl.base.swaps import parse_pairs
from mindcraft_tl.studies.read import Reader, read_items
from mindcraft_tl.studies.rows import Item

HERE = Path(__file__).parent
PREFIXES = ("Read this. ", "Here is some text. ", "Note: ")
PUBLIC_ROWS = 50  # the first of each file, whose rows are shuffled
PLANTED_LAYERS = {12: (2, 6, 10), 30: (4, 15, 26)}  # by the model's depth

# In GPT-2, the heads that bring the swap to the last token: Wang et al. 2022, and Hanna et al. 2023.
S_INHIBITION = ((7, 3), (7, 9), (8, 6), (8, 10))
NAME_MOVERS = ((9, 6), (9, 9), (10, 0))
YEAR_MOVERS = ((5, 5), (6, 1), (6, 9), (7, 10), (8, 11), (9, 1))


@dataclass(frozen=True)
class Task:
    name: str
    pairs: list[PromptPair]
    truth: range | None  # of blocks; -1 is the embedding
    heads: tuple[tuple[int, int], ...] = ()


def _pair(item: Item) -> PromptPair:
    assert not item.problem, item.problem
    return PromptPair.compared(item.text, item.counterfactual, answers=(item.answer, item.counterfactual_answer))


def _carried_by(name: str, pairs: list[PromptPair], heads: tuple[tuple[int, int], ...]) -> Task:
    return Task(name, pairs, range(min(heads)[0], max(heads)[0] + 1), heads)


def written(group: str) -> list[PromptPair]:
    """Model-written prompts, with answers."""
    return [_pair(item) for item in read_items(HERE / "known_prompts.jsonl", Reader()) if item.group == group]


def written_tasks() -> list[Task]:
    circuits = {"repeated name": S_INHIBITION, "third name": NAME_MOVERS, "greater-than": YEAR_MOVERS}
    return [_carried_by(name, written(name), heads) for name, heads in circuits.items()]


def _with_later_years(item: Item) -> Item:
    """The file has no answers. As in our own prompts, each is three years after the start; the other start is 01."""
    return replace(item, answer=f"{min(int(item.carried['label']) + 3, 99):02}", counterfactual_answer="04")


def public_tasks(folder: Path) -> list[Task]:
    years, simple, phrase = (
        list(read_items(folder / name, Reader()))[:PUBLIC_ROWS]
        for name in ("greater_than_data.csv", "simple_test.json", "nounpp_test.json")
    )
    return [
        _carried_by("greater-than, public", [_pair(_with_later_years(item)) for item in years], YEAR_MOVERS),
        Task("agreement, simple", [*map(_pair, simple)], range(-1, 1)),  # the swapped word is the last token
        Task("agreement, across a phrase", [*map(_pair, phrase)], None),  # `masked_span` stands in
    ]


def open_ended() -> list[PromptPair]:
    """Swaps with no right answer, but for those of the last word, which has nowhere to go."""
    sets = json.loads((HERE / "pairs.json").read_text())
    texts = sets["tuning"] | sets["held out"]
    pairs = [PromptPair.swapped(text, swap) for text, swaps in texts.items() for swap in parse_pairs(swaps)]
    return [pair for pair in pairs if pair.after]
