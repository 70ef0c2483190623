"""How good suggested pairs are, for the package's design and two others. About four minutes on one core.

The labels are in suggestions/labels.json. A pair with no label there counts as bad and is printed.
"""

import json
from collections import Counter
from pathlib import Path

from suggestion_designs import causal_only, without_judge
from timing import print_table

from mindcraft_tl.base.swaps import counterfactuals
from mindcraft_tl.discover.suggest import suggest_locally

FOLDER = Path(__file__).parent / "suggestions"
DESIGNS = {
    "masked model and judge": suggest_locally,
    "masked model alone": without_judge,
    "causal model alone": causal_only,
}


def measure(design: str) -> dict[str, str]:
    texts = json.loads((FOLDER / "texts.json").read_text())["held out"]
    labels = json.loads((FOLDER / "labels.json").read_text())["labels"]
    totals: Counter[str] = Counter()
    four_valid = four_good = 0
    for text in texts:
        swaps = DESIGNS[design](text, 6)
        known = {pair: label for each in labels[text].values() for pair, label in each.items()}
        verdicts = Counter(known.get(str(swap), "unlabelled") for swap in swaps)
        if verdicts["unlabelled"]:
            print("unlabelled:", *(swap for swap in swaps if str(swap) not in known), "in", text)
        totals += verdicts
        four_valid += len(counterfactuals(text, swaps)) >= 4
        four_good += verdicts["good"] >= 4
    return {
        "design": design,
        "good pairs": f"{totals['good']} of {totals.total()} ({totals['good'] / totals.total():.0%})",
        "same meaning": str(totals["same meaning"]),
        "does not fit": str(totals["does not fit"]),
        "texts with 4 or more pairs": f"{four_valid} of {len(texts)}",
        "texts with 4 or more good pairs": f"{four_good} of {len(texts)}",
    }


if __name__ == "__main__":
    print_table([measure(design) for design in DESIGNS])
