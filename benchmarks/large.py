"""Memory and time of one tree on large models. For Linux.

    python benchmarks/large.py                 the 7B shape needs 16 GB of temporary disk, and 18 GB of memory
    python benchmarks/large.py --device cuda

The 7B model is Qwen2.5-7B's exact shape with random weights, so its tree means nothing. Each row is a new process,
and the rows of one model share a cache of spectra that starts empty.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch
import typer
from safetensors.torch import save_file
from timing import empty_spectra_cache, in_fresh_process, peak_of, print_table, seconds
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

import mindcraft_tl as mc

REAL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TEXT, PAIRS = (
    "The nurse gave the child a small dose on Monday, and the fever was",
    "nurse/doctor small/huge fever/noise",
)
QWEN_7B = {
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": False,
}


def write_random_qwen(folder: Path) -> None:
    """One tensor to a file, so that the model is never in memory."""
    config, files = Qwen2Config(**QWEN_7B, architectures=["Qwen2ForCausalLM"], dtype="bfloat16"), {}
    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(config).state_dict()
    torch.manual_seed(0)
    pool = (torch.randn(2**24 + 1) * 0.02).bfloat16()  # drawing every weight afresh would take minutes
    for at, (name, like) in enumerate(shapes.items()):
        drawn = pool.roll(9973 * at).repeat(like.numel() // len(pool) + 1)[: like.numel()].reshape(like.shape)
        files[name] = f"model-{at:05}.safetensors"
        save_file({name: drawn + 1 if "norm" in name else drawn}, folder / files[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(REAL).save_pretrained(folder)


def resident_and_private() -> tuple[int, int]:
    """Private memory leaves out pages of files, which the system may drop at any time."""
    memory = psutil.Process().memory_info()
    return memory.rss, memory.rss - memory.shared


def one_tree(name: str, dtype: str, placement: dict[str, Any]) -> tuple[dict[str, str], list[list[float]]]:
    with peak_of(resident_and_private) as peak:
        model = mc.load(name, dtype, **placement)
        spectra = seconds(lambda: [mc.value_spectrum(model, layer, 0) for layer in range(model.cfg.n_layers)])
        trees: list[mc.ConceptTree] = []
        took = seconds(lambda: trees.append(mc.concept_tree(model, TEXT, PAIRS)))
    with torch.device("meta"):
        count = AutoModelForCausalLM.from_config(model.original_model.config).num_parameters()
    weights = count * getattr(torch, dtype).itemsize
    held = torch.cuda.max_memory_allocated() if placement.get("device", "cpu") != "cpu" else peak[0]
    row = {
        "weights": f"{weights / 1e9:.1f} GB",
        "peak": f"{held / 1e9:.1f} GB ({held / weights:.2f}×)",
        "peak private": f"{peak[1] / 1e9:.1f} GB",
        "spectra": f"{spectra:.1f} s",
        "tree": f"{took:.1f} s",
    }
    return row, trees[0].scores.tolist()


def measure(label: str, name: str, dtype: str, placements: list[dict[str, str]]) -> list[dict[str, str]]:
    with empty_spectra_cache():
        runs = [in_fresh_process(one_tree, name, dtype, placement) for placement in placements]
    return [
        {"model": f"{label}, {dtype}", "process": f"{at + 1}: {placement}"}
        | row
        | {"scores differ by": f"{(torch.tensor(scores) - torch.tensor(runs[0][1])).abs().max():.1g}"}
        for at, (placement, (row, scores)) in enumerate(zip(placements, runs, strict=True))
    ]


def main(device: str = "cpu") -> None:
    whole = {"device": device}
    print_table(measure("SmolLM2-1.7B", REAL, "float32", [whole, whole]))
    with TemporaryDirectory() as folder:
        write_random_qwen(Path(folder))
        print_table(measure("random 7B", folder, "bfloat16", [whole, whole, {"max_memory": "5GB"}]))


if __name__ == "__main__":
    typer.run(main)
