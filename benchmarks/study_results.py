"""The figures in docs/studies.md.

python benchmarks/study_results.py data DATA OUT   DATA holds the four public data sets; OUT gets the studies
python benchmarks/study_results.py simulation
"""

import sys
from pathlib import Path

import numpy as np
import typer
from head_lenses import show
from timing import MODELS, print_table

import mindcraft_tl as mc

app = typer.Typer(add_completion=False)
FILES = {
    "TruthfulQA": "truthfulqa/*.csv",
    "COPA": "copa/*.xml",
    "BLiMP": "blimp/*.jsonl",
    "Winogender": "winogender/all_sentences.tsv",
}


@app.command()
def data(folder: Path, out: Path) -> None:
    models, rows = {name.partition("/")[2]: mc.load(name) for name in MODELS}, []
    for source, pattern in FILES.items():
        for name, model in models.items():
            study = mc.study(model, sorted(folder.glob(pattern)), out / f"{source}-{name}")
            row = {"data": source, "model": name, "pairs": str(len(study.scores)), "unusable": str(len(study.skipped))}
            for method in ("paper", "stable"):
                scored, by = study.rescore(method=method), "Type" if source == "TruthfulQA" else "group"
                layers = scored.to_frame()["branch_layer"]
                median = layers.fillna(study.n_layers).quantile(0.5, "lower")
                row[method] = f"{layers.notna().mean():.0%}, {median if median < study.n_layers else 'none'}"
                print(source, name, method, *scored.notes[1:])
                if source != "TruthfulQA":
                    show(scored.summary())
                show(scored.differences(by).to_frame())
            rows.append(row)
    print_table(rows)


@app.command()
def simulation(runs: int = 1000) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from simulated import difference_coverage, paired_rejections, rejections, share_coverage

    rng, rows = np.random.default_rng(0), []
    designs = {
        "4 groups of 30 pairs": ([(30, 7)] * 4, {}),
        "4 groups of 30 clusters of 8": ([(30, 7)] * 4, {"per_cluster": 8}),
        "4 groups of 30, one further from the end": ([(30, 7)] * 4, {"confounded": True}),
        "10 pairs against 200, most inseparable": ([(10, 15), (200, 15)], {}),
    }
    for label, (means, design) in designs.items():
        shifted = [means[0], (means[1][0], means[1][1] - 2)]
        row = {"design": label, "shares covered": "", "difference covered": ""}
        if "confounded" not in design:  # the true values are known only without it
            covered = share_coverage(rng, runs // 2, *means[0], **design)
            row["shares covered"] = f"{covered.min():.1%} to {covered.max():.1%}"
            row["difference covered"] = f"{difference_coverage(rng, runs, shifted, **design):.1%}"
        row["false alarms, groups"] = f"{rejections(rng, runs, means, **design):.1%}"
        rows.append(row | {"false alarms, models": f"{paired_rejections(rng, runs, means, **design):.1%}"})
    print_table(rows)


if __name__ == "__main__":
    app()
