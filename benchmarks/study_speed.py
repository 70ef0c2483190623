"""A study against other ways of running its texts, and against its number of rows.

    python benchmarks/study_speed.py speed DATA     DATA holds blimp/*.jsonl and truthfulqa/TruthfulQA.csv
    python benchmarks/study_speed.py growth DATA

Our time covers everything from the file to the folder, with all three methods' scores.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import typer
from peers import cache_loop, plain_body, sorted_batches
from timing import MODELS, in_fresh_process, peak_of, print_table, race, resident, seconds

import mindcraft_tl as mc

app = typer.Typer(add_completion=False)
LOOPED = 8  # the loop runs one text in this many, and its time is scaled up


def sample(data: Path, name: str, rows: int, folder: str) -> Path:
    """Rows drawn evenly from the whole data set, in its own format."""
    if name == "BLiMP":
        table = pd.concat(pd.read_json(file, lines=True) for file in sorted(data.glob("blimp/*.jsonl")))
        table[:: len(table) // rows][:rows].to_json(path := Path(folder, "rows.jsonl"), orient="records", lines=True)
    else:
        table = pd.read_csv(data / "truthfulqa/TruthfulQA.csv")
        table[:: len(table) // rows][:rows].to_csv(path := Path(folder, "rows.csv"), index=False)
    return path


def fresh_study(model: Any, file: Path) -> mc.Study:
    with TemporaryDirectory() as folder:
        return mc.study(model, file, Path(folder, "study"), prepend_bos=False)


@app.command()
def speed(data: Path, rounds: int = 2) -> None:
    table = []
    for name in MODELS:
        model, plain = mc.load(name, device="cpu"), plain_body(name)
        for source, rows in (("BLiMP", 256), ("TruthfulQA", 96)):
            with TemporaryDirectory() as folder:
                file = sample(data, source, rows, folder)
                texts = fresh_study(model, file).to_frame()[["text", "counterfactual"]].to_numpy().ravel().tolist()
                contenders = {size: partial(sorted_batches, *plain, texts, size) for size in (16, 64)}
                looped = partial(cache_loop, model, texts[::LOOPED])
                times = race({"study": partial(fresh_study, model, file), "loop": looped} | contenders, rounds)
            ours = times["study"]
            table.append(
                {
                    "model": name,
                    "data": f"{source}, {rows} rows",
                    "pairs a second": f"{rows / ours:.0f}",
                    "`run_with_cache` loop": f"{times['loop'] * LOOPED / ours:.1f}×",
                    "sorted padded batches": f"{min(times[size] for size in contenders) / ours:.2f}×",
                }
            )
    print_table(table)


def cost(file: Path) -> tuple[float, int]:
    model = mc.load(MODELS[0], device="cpu")
    mc.concept_tree(model, "The soup was cold today.", "cold/hot")  # warm up
    with peak_of(resident) as peak:
        took = seconds(partial(fresh_study, model, file))
    return took, peak[0]


@app.command()
def growth(data: Path, rows: int = 400) -> None:
    with TemporaryDirectory() as folder:
        costs = {n: in_fresh_process(cost, sample(data, "BLiMP", n, folder)) for n in (rows, 10 * rows)}
    time, memory = costs[rows]
    print_table(
        [
            {"rows": f"{n:,}", "time": f"{t:.1f} s ({t / time:.1f}×)", "peak": f"{m / 1e9:.2f} GB ({m / memory:.2f}×)"}
            for n, (t, m) in costs.items()
        ]
    )


if __name__ == "__main__":
    app()
