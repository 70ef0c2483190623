"""Flows and causal trees on the six scenarios, against other ways of making the same patches.

    python benchmarks/flow.py                speed, on GPT-2 and SmolLM2-135M
    python benchmarks/flow.py --swap first   with each scenario's first swap, which costs a flow the most
    python benchmarks/flow.py --words        every head and MLP at every word, on two prompts
    python benchmarks/flow.py --memory       a prompt of 200 tokens on SmolLM2-360M

Each scenario gives one flow, by default for the swap in the middle of its list. Our times are of whole calls. The
other ways cost the same for every patch, so each is timed on a sample, and scaled to all of the patches.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr
from functools import partial
from io import StringIO
from itertools import pairwise
from typing import Any

import pandas as pd
import torch
import typer
from timing import ALL_MODELS, MODELS, in_fresh_process, peak_extra_bytes, print_table, seconds
from transformer_lens import patching
from transformers import AutoModelForCausalLM
from trees import SCENARIOS

import mindcraft_tl as mc

SAMPLE = 6  # patches of each scenario, for a way that makes a pass for each
SWEEP = partial(patching.generic_activation_patch, patch_setter=patching.layer_pos_patch_setter)
HEADS = partial(patching.generic_activation_patch, patch_setter=patching.layer_head_vector_patch_setter)


def lens_patches(model: Any, tokens: torch.Tensor, cache: Any, patch: Callable[..., Any], name: str) -> None:
    """`SAMPLE` patches by TransformerLens's own loop, which is behind its `get_act_patch_*`."""
    cells = pd.DataFrame({"layer": range(SAMPLE), "place": range(SAMPLE)})
    with redirect_stderr(StringIO()):
        patch(model, tokens, cache, lambda logits: logits[0, -1, :2].diff()[0], activation_name=name, index_df=cells)


def batched_layer(hf: Any, tokens: torch.Tensor, stream: torch.Tensor) -> None:
    """One layer of the sweep: a batch with a row for each position. Only the last token is unembedded."""
    places = torch.arange(tokens.shape[1])

    def put(block: object, args: tuple[torch.Tensor, ...]) -> None:
        args[0][places, places] = stream[0]

    blocks = hf.base_model.h if hasattr(hf.base_model, "h") else hf.base_model.layers
    with blocks[1].register_forward_pre_hook(put):
        hf(tokens.expand(len(places), -1), use_cache=False, logits_to_keep=1)


@torch.no_grad()
def scenario_times(model: Any, hf: Any, scenario: dict[str, Any], swap: str, clock: Callable[[], float]) -> Counter:
    def timed(work: Callable[..., object], *arguments: Any, **options: Any) -> float:
        start = clock()
        work(*arguments, **options)
        return clock() - start

    text, pairs, cfg = scenario["text"], scenario["pairs"], model.cfg
    pair = pairs[{"first": 0, "middle": len(pairs) // 2, "last": -1}[swap]]
    tokens = model.to_tokens(text)
    _, cache = model.run_with_cache(tokens)
    cells, components = cfg.n_layers * tokens.shape[1], cfg.n_layers * (cfg.n_heads + 1)
    flow = partial(timed, mc.concept_flow, model, text, pair)
    trees = [(method, timed(mc.concept_tree, model, text, pairs, method)) for method in ("paper", "causal") * 2]
    return Counter(
        flow=flow(),
        sweep=timed(lens_patches, model, tokens, cache, SWEEP, "resid_pre") * cells / SAMPLE,
        batched=timed(batched_layer, hf, tokens, cache["blocks.1.hook_resid_pre"]) * cfg.n_layers,
        components=flow(components=True, rows="roles") - flow(rows="roles"),
        passes=timed(lens_patches, model, tokens, cache, HEADS, "z") * components / SAMPLE,
        **{method: min(took for name, took in trees if name == method) for method in ("paper", "causal")},
    )


def speed(name: str, swap: str, clock: Callable[[], float]) -> dict[str, str]:
    model, hf = mc.load(name, device="cpu"), AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    scenario_times(model, hf, {"text": "It is a good day for a walk", "pairs": ["walk/run"]}, swap, clock)  # warm-up
    total = sum((scenario_times(model, hf, scenario, swap, clock) for scenario in SCENARIOS), Counter())
    return {
        "model": name,
        "a flow": f"{total['flow'] / len(SCENARIOS):.1f} s",
        "TransformerLens's sweep": f"{total['sweep'] / total['flow']:.1f}×",
        "batched sweep": f"{total['batched'] / total['flow']:.1f}×",
        "its components": f"{total['components'] / len(SCENARIOS):.1f} s",
        "a pass for each": f"{total['passes'] / total['components']:.1f}×",
        "causal ÷ paper tree": f"{total['causal'] / total['paper']:.2f}",
    }


TRACED = [
    ("When John and Mary went to the store, John gave a drink to", "John/Mary[1]", (" Mary", " John")),
    ("The Eiffel Tower is in the city of", "Eiffel Tower/Colosseum", (" Paris", " Rome")),
]


@torch.no_grad()
def at_words(name: str, clock: Callable[[], float]) -> Iterator[dict[str, str]]:
    """The other ways are spared the map, and the words before the swap. A bare pass patches nothing."""
    model, hf = mc.load(name, device="cpu"), AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for text, swap, answers in TRACED:
        tokens = model.to_tokens(text)
        _, cache = model.run_with_cache(tokens)
        hf(tokens), mc.concept_flow(model, text, swap, answers, rows="roles")  # warm-up
        times = [clock()]
        flow = mc.concept_flow(model, text, swap, answers, "words")
        times.append(clock())
        lens_patches(model, tokens, cache, HEADS, "z")
        times.append(clock())
        for _ in range(SAMPLE):
            hf(tokens, use_cache=False, logits_to_keep=1)
        ours, lens, bare = (end - start for start, end in pairwise([*times, clock()]))
        patches = (len(flow.words) - flow.swapped.index(True)) * model.cfg.n_layers * (model.cfg.n_heads + 1)
        yield {
            "model": name,
            "swap": swap,
            "patches": f"{patches:,}",
            "the flow": f"{ours:.1f} s",
            "TransformerLens's loop": f"{lens / SAMPLE * patches / ours:.1f}×",
            "a bare transformers pass for each": f"{bare / SAMPLE * patches / ours:.1f}×",
        }


def memory(name: str, before_end: int, rows: str, components: bool) -> dict[str, str]:
    model = mc.load(name, device="cpu")
    ids = model.tokenizer(" ".join([scenario["text"] for scenario in SCENARIOS] * 2))["input_ids"][:200]
    place = len(ids) - before_end
    texts = [model.tokenizer.decode(ids[:place]) + word + model.tokenizer.decode(ids[place + 1 :]) for word in SWAPPED]
    with torch.no_grad():
        model(texts[0][:40])  # weights are mapped from disk, and count as resident only once read
    flows, took = [], []

    def work() -> None:
        flows.append(mc.concept_flow(model, *texts, components=components, rows=rows, prepend_bos=False))

    extra = peak_extra_bytes(lambda: took.append(seconds(work)))
    return {
        "tokens": str(len(flows[0].pairs[0].tokens[0])),
        "swap": f"{before_end} from the end",
        "rows": rows + (", with components" if components else ""),
        "time": f"{took[0]:.0f} s",
        "peak above the loaded model": f"{extra / 1e9:.2f} GB",
    }


SWAPPED = " good", " bad"


def main(
    swap: str = typer.Option("middle", help="first, middle or last"),
    words: bool = typer.Option(False, "--words"),
    measure_memory: bool = typer.Option(False, "--memory"),
    whole: bool = typer.Option(False, help="With --memory, every word and component behind an early swap: an hour."),
    cpu_time: bool = typer.Option(False, help="Count CPU time, for a busy machine. Set OMP_NUM_THREADS=1."),
) -> None:
    clock = time.process_time if cpu_time else time.perf_counter
    if words:
        print_table([row for name in MODELS for row in at_words(name, clock)])
    elif measure_memory:
        cases = [(195, "words", True)] if whole else [(195, "roles", False), (6, "words", True)]
        print_table([in_fresh_process(memory, ALL_MODELS[-1], *case) for case in cases])
    else:
        print_table([speed(name, swap, clock) for name in MODELS])


if __name__ == "__main__":
    typer.run(main)
