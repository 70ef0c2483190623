"""The passes and the copies between host and device that a call needs, counted on a simulated accelerator.

    python benchmarks/devices.py

The model is a narrow random Llama with a 7B model's 32 layers of 32 heads, and the device says that it has 80 GB.
Each call is warm, and attention's arithmetic is left out, as the host would have to do it.
Counts do not depend on the machine; they say nothing of a real GPU's speed.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from timing import print_table
from transformers import AutoModelForCausalLM, LlamaConfig

import mindcraft_tl as mc

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import tiny
import two_devices

TEXT, SWAP = "a b c de", mc.Swap("a", "x")  # with BOS, nine tokens


def count(name: str, call: Callable[[], object]) -> dict[str, str]:
    call()
    with two_devices.copies() as copies, patch.object(torch, "embedding", wraps=torch.embedding) as passes:
        call()
    return {
        "call": name,
        "passes": f"{passes.call_count:,}",
        "copies to the device": f"{copies['to_device']:,}",
        "copies back": f"{copies['to_host']:,}",
        "bytes back": f"{copies['bytes_to_host']:,}",
    }


def main() -> None:
    two_devices.install()
    two_devices.Accelerator.free = two_devices.Accelerator.total = 80 * 10**9
    shape = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 64}
    config = LlamaConfig(vocab_size=264, intermediate_size=64, max_position_embeddings=8192, **shape)
    with TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
        model = mc.load(folder, device="sim:0")
    calls = {
        "tree": lambda: mc.concept_tree(model, TEXT, [SWAP]),
        "flow": lambda: mc.concept_flow(model, TEXT, SWAP),
        "flow with components": lambda: mc.concept_flow(model, TEXT, SWAP, components=True),
    }
    with patch("torch.nn.functional.scaled_dot_product_attention", lambda query, *_, **__: query):
        print_table([count(name, call) for name, call in calls.items()])


if __name__ == "__main__":
    main()
