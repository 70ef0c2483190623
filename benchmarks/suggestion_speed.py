"""What suggesting pairs for a 40-word text costs, in plain forward passes of that text."""

from functools import partial

import torch
from timing import MODELS, print_table, race

import mindcraft_tl as mc

TEXT = (
    "Workers at the factory went on strike last week to demand higher wages and safer conditions, but the owner "
    "refused to meet the union, and the government has so far declined to intervene in what it calls a private dispute."
)


@torch.no_grad()
def measure(name: str) -> dict[str, str]:
    model = mc.load(name, device="cpu")
    contenders = {"forward": partial(model, model.to_tokens(TEXT)), "suggest": partial(mc.suggest_pairs, model, TEXT)}
    times = race(contenders, rounds=3)
    return {
        "model": name,
        "one forward pass": f"{times['forward']:.3f} s",
        "`suggest_pairs`": f"{times['suggest']:.2f} s",
        "in forward passes": f"{times['suggest'] / times['forward']:.0f}",
    }


if __name__ == "__main__":
    assert len(TEXT.split()) == 40
    print_table([measure(name) for name in MODELS])
