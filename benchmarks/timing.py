"""What the benchmarks share: interleaved timing, peak memory, and a table."""

import os
import re
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import psutil
import torch
from huggingface_hub.constants import HF_HOME

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
ALL_MODELS = (*MODELS, "HuggingFaceTB/SmolLM2-360M-Instruct")


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def race(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median seconds of each, after one warm-up. They take turns, so drift in the machine's speed hits all alike."""
    times = [{name: seconds(work) for name, work in contenders.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(each[name] for each in times[1:]) for name in contenders}


@contextmanager
def peak_of(read: Callable[[], Sequence[int]]) -> Iterator[list[int]]:
    """The highest of each number that `read` gives, sampled every 2 ms."""
    peak, done = list(read()), threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            peak[:] = map(max, peak, read())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()


def resident() -> tuple[int]:
    return (psutil.Process().memory_info().rss,)


def peak_extra_bytes(work: Callable[[], object]) -> int:
    """How far resident memory rises above its level at the start."""
    with peak_of(resident) as peak:
        start = peak[0]
        work()
    return peak[0] - start


@contextmanager
def empty_spectra_cache() -> Iterator[None]:
    """So that a first call is one. For Linux; other processes started meanwhile share the cache."""
    with TemporaryDirectory() as folder, patch.dict(os.environ, XDG_CACHE_HOME=folder, HF_HOME=HF_HOME):
        yield


def in_fresh_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        return fresh.submit(work, *arguments).result()


def processor() -> str:
    """Its name, family and widest vectors. For Linux."""
    facts = dict(re.findall(r"(model name|cpu family)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    return f"{facts.get('model name')} (family {facts.get('cpu family')}, {torch.backends.cpu.get_cpu_capability()})"


def print_table(rows: Sequence[Mapping[str, str]]) -> None:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformer_lens", "transformers"))
    print(f"\n{processor()}, {torch.get_num_threads()} threads, {libraries}\n")
    for cells in (rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print(f"| {' | '.join(cells)} |")
