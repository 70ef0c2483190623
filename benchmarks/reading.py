"""A sentence's "read" tree, against a whole `transformers` pass for each prompt and cut.

    python benchmarks/reading.py

The peer runs all the cuts of a prompt as one batch, with a mask for each block, and unembeds only the last token.
"""

from functools import partial
from typing import Any

import torch
import typer
from timing import MODELS, print_table, race
from transformers import AutoModelForCausalLM

import mindcraft_tl as mc
from mindcraft_tl.base.tokens import Tokens, shared_prefix, shared_suffix

TEXT = "The nurse gave the child a small dose of aspirin on Monday, and by evening the fever was"
PAIRS = "nurse/doctor child/horse small/huge aspirin/poison Monday/Friday fever/noise"


@torch.no_grad()
def every_cut(hf: Any, tokens: Tokens, word: slice) -> torch.Tensor:
    """The next token's log-probabilities, `[cut, vocabulary]`."""
    blocks = next(each for each in hf.modules() if isinstance(each, torch.nn.ModuleList))

    def mask(layer: int, module: object, args: tuple, kwargs: dict) -> tuple:
        seen = torch.ones(len(blocks), 1, len(tokens), len(tokens), dtype=torch.bool).tril()
        seen[:layer, :, word.stop :, word] = False
        return args, kwargs | {"attention_mask": seen}

    attention = [getattr(block, "self_attn", None) or block.attn for block in blocks]
    handles = [each.register_forward_pre_hook(partial(mask, n), with_kwargs=True) for n, each in enumerate(attention)]
    logits = hf(torch.tensor([tokens] * len(blocks)), use_cache=False, logits_to_keep=1).logits[:, 0]
    for handle in handles:
        handle.remove()
    return logits.double().log_softmax(-1)


def whole_passes(hf: Any, text: Tokens, others: list[Tokens]) -> torch.Tensor:
    distances = []
    for other in others:
        start, after = shared_prefix(text, other), shared_suffix(text, other)
        p, q = (every_cut(hf, each, slice(start, len(each) - after)) for each in (text, other))
        distances.append((q - p) @ (q[-1].exp() - p[-1].exp()))
    return torch.stack(distances)


def speed(name: str, rounds: int) -> dict[str, str]:
    model, hf = mc.load(name, device="cpu"), AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    grow, theirs = partial(mc.concept_tree, model, TEXT, PAIRS, "read"), []
    tree = grow()
    text, *others = tree.tokens
    times = race({"ours": grow, "theirs": lambda: theirs.append(whole_passes(hf, text, others))}, rounds)
    return {
        "model": name,
        "tree": f"{times['ours']:.1f} s",
        "a pass for each prompt and cut": f"{times['theirs'] / times['ours']:.1f}×",
        "largest difference": f"{(tree.distances - theirs[-1]).abs().max():.0e} nats",
    }


def main(rounds: int = 3) -> None:
    print_table([speed(name, rounds) for name in MODELS])


if __name__ == "__main__":
    typer.run(main)
