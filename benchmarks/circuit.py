"""How much of the effect Wang et al.'s (2022) circuit keeps alone in GPT-2, by each kind of mean.

    python benchmarks/circuit.py

The templates and names are model-written. Each pair swaps which of two random names is repeated, and each reference
prompt has three random names.
"""

import random

import numpy as np
import torch
import typer
from timing import print_table

import mindcraft_tl as mc

HEADS = {0: [1, 10], 2: [2], 3: [0], 4: [11], 5: [5, 8, 9], 6: [9], 7: [3, 9], 8: [6, 10], 9: [0, 6, 7, 9]}
HEADS |= {10: [0, 1, 2, 6, 7, 10], 11: [2, 9, 10]}
CIRCUIT = [(layer, head) for layer, heads in HEADS.items() for head in heads]
TEMPLATES = (
    "When {} and {} got home, {} threw the ball to",
    "After {} and {} finished lunch, {} handed the bill to",
    "While {} and {} were waiting for the bus, {} gave an apple to",
    "Once {} and {} had reached the farm, {} gave a basket to",
)
NAMES = """Ann Tom Sue Bob Kate Jim Lucy Paul Emma Mark Ruth Sam Alice David Helen Peter Laura Simon Grace Henry Sarah
Daniel Julia Martin Claire Robert Nancy George Rachel Kevin""".split()  # noqa: SIM905


def prompts(
    template: str, pairs: int, references: int
) -> tuple[list[str], list[str], list[tuple[str, ...]], list[str]]:
    """Texts, counterfactuals, answers and reference prompts."""
    rng = random.Random(template)
    names = [rng.sample(NAMES, 2) for _ in range(pairs)]
    texts, others = ([template.format(*two, two[repeated]) for two in names] for repeated in (1, 0))
    reference = [template.format(*rng.sample(NAMES, 3)) for _ in range(references)]
    return texts, others, [(f" {first}", f" {second}") for first, second in names], reference


@torch.no_grad()
def main(pairs: int = 16, references: int = 32, bos: bool = True) -> None:
    model, found = mc.load("openai-community/gpt2", device="cpu"), {}
    rest = [head for head in np.ndindex(12, 12) if head not in CIRCUIT]
    for template in TEMPLATES:
        texts, others, answers, reference = prompts(template, pairs, references)
        tokens = model.to_tokens(texts + others, prepend_bos=bos)
        wanted = torch.tensor([[model.to_single_token(name) for name in two] for two in answers * 2])
        means = (mc.ablate_heads(model, rest, reference, mean=mean, prepend_bos=bos) for mean in ("word", "overall"))
        logits = (model.run_with_hooks(tokens, fwd_hooks=hooks)[:, -1] for hooks in ([], *means))
        found[template] = torch.stack([each.gather(1, wanted).diff().view(2, -1).diff(dim=0).mean() for each in logits])
    found["all"] = torch.stack(list(found.values())).mean(0)
    print_table(
        [
            {
                "template": name,
                "effect": f"{whole:.2f}",
                "a mean at each word": f"{by_word / whole:.0%}",
                "one overall mean": f"{overall / whole:.0%}",
            }
            for name, (whole, by_word, overall) in found.items()
        ]
    )


if __name__ == "__main__":
    typer.run(main)
