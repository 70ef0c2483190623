"""A tree's time against its distinct tokens, for long prompts and for many swaps."""

from time import perf_counter
from typing import Any

from floor import distinct_tokens
from timing import MODELS, print_table

import mindcraft_tl as mc
from mindcraft_tl.heads.prompts import PROSE


def long_prompt(model: Any, length: int) -> tuple[str, list[tuple[str, str]]]:
    """Twenty numbers spread evenly through prose, each of them swapped."""
    prose = model.tokenizer.encode(" ".join(PROSE * 10), verbose=False)
    step, numbers = length // 20 - 1, range(101, 121)
    pieces = (f" {n} {model.tokenizer.decode(prose[i * step : (i + 1) * step]).strip()}" for i, n in enumerate(numbers))
    return "".join(pieces), [(str(number), str(number + 100)) for number in numbers]


def many_swaps(count: int) -> tuple[str, list[tuple[str, str]]]:
    return "The bill for the dinner came to 58 dollars, so we", [("58", str(100 + n)) for n in range(count)]


def main() -> None:
    model, rows = mc.load(MODELS[0], device="cpu"), []
    cases = [*(long_prompt(model, length) for length in (250, 500, 1000)), *map(many_swaps, (200, 2000))]
    mc.concept_tree(model, *many_swaps(20))  # warm up
    for text, pairs in cases:
        start = perf_counter()
        tree = mc.concept_tree(model, text, pairs)
        tree.to_frame()
        took, distinct = perf_counter() - start, distinct_tokens(tree.tokens)
        rows.append(
            {
                "prompt": f"{len(tree.tokens[0]):,} tokens",
                "swaps": f"{len(pairs):,}",
                "distinct tokens": f"{distinct:,}",
                "time": f"{took:.1f} s",
                "for each": f"{1000 * took / distinct:.2f} ms",
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
