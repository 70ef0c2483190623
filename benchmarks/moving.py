"""How far splits between classes move, and the speed of that against whole `transformers` passes.

    python benchmarks/moving.py [--model NAME]

The words are ten of each of six classes of BLESS (Baroni and Lenci, 2011), in ../shared, drawn with a fixed seed; it
has only nine trees. The peer runs a context's words as one batch for each vector, and unembeds only their last tokens.
"""

from pathlib import Path
from typing import Any

import pandas as pd
import torch
import typer
from timing import print_table, race, seconds
from transformers import AutoModelForCausalLM, AutoTokenizer

import mindcraft_tl as mc
from mindcraft_tl.steering.check import with_random

BLESS = Path(__file__).resolve().parents[2] / "shared/data/categories/bless.csv"
SPLITS = {
    "living or made": (["bird", "ground_mammal", "tree", "fruit"], ["tool", "vehicle"]),
    "plant or animal": (["tree", "fruit"], ["bird", "ground_mammal"]),
    "vehicle or tool": (["vehicle"], ["tool"]),
    "tree or fruit": (["tree"], ["fruit"]),
    "bird or mammal": (["bird"], ["ground_mammal"]),
}


def words_of(classes: list[str]) -> list[str]:
    shuffled = pd.read_csv(BLESS).dropna().sample(frac=1, random_state=0)
    return [word for name in classes for word in shuffled[shuffled["category"] == name]["word"][:10]]


@torch.no_grad()
def whole_pass(hf: Any, tokenizer: Any, context: str, words: list[str], block: int, vectors: Any) -> tuple[Any, Any]:
    """The logits with `vectors` added, and the words' states before that."""
    prompts = [[tokenizer.bos_token_id, *tokenizer.encode(context.format(word))] for word in words]
    after = len(tokenizer.encode(context.partition("{}")[2]))
    width = max(map(len, prompts))
    tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    states = []

    def push(module: object, inputs: object, stream: torch.Tensor) -> None:
        states.append(stream[:, -1 - after].clone())
        stream[:, -1 - after] += vectors

    blocks = next(module for module in hf.modules() if isinstance(module, torch.nn.ModuleList))
    with blocks[block].register_forward_hook(push):
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        output = hf(tokens, attention_mask=mask, position_ids=positions, use_cache=False, logits_to_keep=1)
    return output.logits[:, 0].double(), states[0]


def whole_passes(hf: Any, tokenizer: Any, contexts: list[str], words: list[str], blocks: list[int]) -> torch.Tensor:
    """`moved` as `[1 + draw, block]`, for the first half of `words` against the second."""
    half = len(words) // 2
    signs = torch.tensor([1.0] * half + [-1.0] * half)
    moved = torch.empty(3, len(blocks))
    for column, block in enumerate(blocks):
        runs = [whole_pass(hf, tokenizer, context, words, block, 0) for context in contexts]
        logits, states = map(torch.stack, zip(*runs, strict=True))
        metrics = signs.double() @ logits.softmax(-1)
        own = states.mean(0).view(2, half, -1)
        towards_other = own.mean(1, keepdim=True).flip(0) - (own.sum(1, keepdim=True) - own) / (half - 1)
        directions = signs[:, None] * towards_other.flatten(0, 1)
        edits = signs[:, None] * torch.cat([with_random(direction[None], 2, 0) for direction in directions], 1)
        for draw, vectors in enumerate(edits):
            edited = torch.stack([whole_pass(hf, tokenizer, context, words, block, vectors)[0] for context in contexts])
            left = (metrics * (signs.double() @ edited)).sum() / (metrics * (signs.double() @ logits)).sum()
            moved[draw, column] = (1 - left) / 2
    return moved


def speed(model: Any, hf: Any, tokenizer: Any, block: int, rounds: int) -> dict[str, str]:
    birds, mammals = map(words_of, SPLITS["bird or mammal"])
    hierarchy = mc.concept_hierarchy(model, words=birds + mammals, kind="noun", layers=False)
    contexts = list(hierarchy.contexts[:5])
    ours, theirs = [], []
    contenders = {
        "ours": lambda: ours.append(mc.split_check(model, hierarchy, (birds, mammals), block).curves[0]),
        "theirs": lambda: theirs.append(whole_passes(hf, tokenizer, contexts, birds + mammals, [block])),
    }
    times = race(contenders, rounds)
    return {
        "bird or mammal, after block": str(block),
        "check": f"{times['ours']:.1f} s",
        "whole passes": f"{times['theirs'] / times['ours']:.1f}×",
        "largest difference": f"{(ours[-1] - theirs[-1]).abs().max():.0e}",
    }


def main(model: str = "HuggingFaceTB/SmolLM2-135M", rounds: int = 1) -> None:
    hf = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(model)
    ours = mc.load(model, device="cpu")
    splits = [(words_of(first), words_of(second)) for first, second in SPLITS.values()]
    hierarchy = mc.concept_hierarchy(ours, words=splits[0][0] + splits[0][1], kind="noun", layers=False)
    checks = []
    taken = seconds(lambda: checks.append(mc.split_check(ours, hierarchy, splits)))
    (check,) = checks
    frame = check.to_frame().assign(split=list(SPLITS)).drop(columns="sides")
    print(frame.to_string(index=False, float_format="{:.2f}".format), *check.notes, f"{taken:.0f} s", sep="\n")
    print(pd.DataFrame(check.curves[:, 0], list(SPLITS), check.blocks).to_string(float_format="{:.2f}".format))
    print_table([speed(ours, hf, tokenizer, check.after_block, rounds)])


if __name__ == "__main__":
    typer.run(main)
