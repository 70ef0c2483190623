"""What the benchmarks share: interleaved timing, peak memory, and a table."""

import platform
import statistics
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version

import psutil
import torch

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def race(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median seconds of each, after one warm-up. They take turns, so drift in the machine's speed hits all alike."""
    times = [{name: seconds(work) for name, work in contenders.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(each[name] for each in times[1:]) for name in contenders}


def peak_extra_bytes(work: Callable[[], object]) -> int:
    """How far resident memory rises above its level at the start, sampled every 2 ms."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.002):
            samples.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return max(samples) - samples[0]


def print_table(rows: Sequence[Mapping[str, str]]) -> None:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformer_lens", "transformers"))
    print(f"\n{platform.machine()}, {torch.get_num_threads()} threads, {libraries}\n")
    for cells in (rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print(f"| {' | '.join(cells)} |")
