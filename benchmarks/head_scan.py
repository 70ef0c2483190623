"""`scan_heads` against one patched forward pass for each head, on copying prompts of 61 tokens.

    python benchmarks/head_scan.py            the Bridge
    python benchmarks/head_scan.py --hooked   HookedTransformer (needs TransformerLens 3.9)

The plain way takes all examples as one batch. Its passes all cost the same, so it is run and checked on `--heads`
heads spread over the model, and its time is scaled up to all of them.
"""

import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import typer
from timing import MODELS, peak_extra_bytes, print_table
from torch import Tensor

import mindcraft_tl as mc
from mindcraft_tl.heads.find import copying_trials, usable_entities
from mindcraft_tl.heads.prompts import ENTITIES, PROSE
from mindcraft_tl.model.setup import Setup


def load(name: str, hooked: bool) -> Any:
    if not hooked:
        return mc.load(name, device="cpu")
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from tiny import hooked_model  # HookedTransformer.from_pretrained does not know SmolLM2

    return hooked_model(name)


def patch(z: Tensor, hook: Any, head: int, source: Tensor) -> None:
    z[:, -2, head] = source[:, -2, head]


@torch.no_grad()
def measure(name: str, hooked: bool, examples: int, heads: int, clock: Any) -> dict[str, str]:
    model = load(name, hooked)
    setup = Setup(model, True)
    entities = [tokens for tokens in usable_entities(setup, ENTITIES, 8, False).values() if len(tokens) == 2]
    trials = copying_trials(setup, entities[:examples], 0, " ".join(PROSE), 0)["concept"]
    clean, corrupt = (torch.tensor([each[side].prompt for each in trials]) for side in (0, 1))
    answer = torch.tensor([metric.answers[0][0] for _, _, metric in trials])

    def log_probs(hooks: list[Any]) -> Tensor:
        return model.run_with_hooks(corrupt, fwd_hooks=hooks)[:, -1].log_softmax(-1)[range(len(answer)), answer]

    cache, base = model.run_with_cache(clean, names_filter=lambda name: name.endswith("hook_z"))[1], log_probs([])
    extra = peak_extra_bytes(lambda: mc.scan_heads(model, clean[:1], corrupt[:1], answer[:1]))  # also the warm-up
    start = clock()
    scores = mc.scan_heads(model, clean, corrupt, answer, metric="logprob")
    ours, start, errors = clock() - start, clock(), []
    for index in torch.linspace(0, scores.numel() - 1, min(heads, scores.numel())).round().long().tolist():
        layer, head = divmod(index, scores.shape[1])
        point = f"blocks.{layer}.attn.hook_z"
        rise = log_probs([(point, partial(patch, head=head, source=cache[point]))]) - base
        errors.append(abs(float(rise.mean() - scores[layer, head])))
    plain = (clock() - start) * scores.numel() / len(errors)
    return {
        "model": name,
        "class": type(model).__name__,
        "scan, an example": f"{ours / len(trials):.2f} s",
        "a pass for each head": f"{plain / len(trials):.0f} s ({plain / ours:.0f}×)",
        "largest difference in log-probability": f"{max(errors):.0e}",
        "peak extra memory": f"{extra / 1e9:.2f} GB",
    }


def main(hooked: bool = False, examples: int = 4, heads: int = 12, cpu_time: bool = False) -> None:
    clock = time.process_time if cpu_time else time.perf_counter
    print_table([measure(name, hooked, examples, heads, clock) for name in MODELS])


if __name__ == "__main__":
    typer.run(main)
