"""Hierarchies: agreement with public taxonomies, claims on null data, speed and memory.

./run exec python benchmarks/hierarchy.py agreement [--model NAME] [--shuffled] [--sets bless essli] [--cosines]
./run exec python benchmarks/hierarchy.py structure [--model NAME] [--shuffled]
./run exec python benchmarks/hierarchy.py nulls [--model NAME]
./run exec python benchmarks/hierarchy.py speed [--model NAME] [--release 63c80df]
./run exec python benchmarks/hierarchy.py large [--model NAME] [--words 2000] [--shape]

The public sets are BLESS (Baroni and Lenci, 2011) and the verbs of the ESSLLI 2008 workshop, in ../shared. The levels
above BLESS's classes are model-labelled, and the other words are model-written. `speed` needs the git history.
"""

import argparse
import cProfile
import pstats
import subprocess
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.cluster.hierarchy import cophenet
from scipy.spatial.distance import squareform
from scipy.stats import spearmanr
from timing import peak_extra_bytes, print_table, race, seconds
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import mindcraft_tl as mc
from mindcraft_tl.hierarchy.agreement import nearness_of, score_triples
from mindcraft_tl.hierarchy.contexts import CONTEXTS, fill_in
from mindcraft_tl.hierarchy.reading import Reading
from mindcraft_tl.hierarchy.words import Taxonomy, read_words

ROOT = Path(__file__).resolve().parents[1]
EVERYDAY = str(ROOT / "nbs/tutorials/everyday.csv")
DATA = ROOT.parent / "shared/data/categories"
ANIMALS = ("water_animal", "bird", "ground_mammal", "amphibian_reptile", "insect")
PLANTS = ("vegetable", "fruit", "tree")
OWN = {
    "nonsense": "blicket florp wuggle snerd trabe plonf zindle quoam drisk vemp glorn skeef moxil prund thwib jorble "
    "crand yusk fendle brolt",
    "rare animals": "quoll dhole gerenuk binturong solenodon dotterel hoatzin kagu pratincole drongo burbot gudgeon "
    "opah wrasse tench tuatara gharial taipan tegu boomslang",
    "common animals": "camel wolf otter parrot swan heron shark eel sardine mosquito beetle termite",
    "days and months": "Monday Tuesday Friday Sunday January April July October",
    "things": "drill pliers rake trumpet violin drum tractor taxi canoe sock trousers apron",
}


def load(options: Namespace) -> tuple[Any, Any, Any]:
    """The model for us, and for plain `transformers`. They share their weights."""
    torch.manual_seed(0)
    hf = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    for weight in hf.parameters() if options.shuffled else ():
        weight.copy_(weight.flatten()[torch.randperm(weight.numel())].view_as(weight))
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    return mc.load(hf, tokenizer=tokenizer, device="cpu"), hf, tokenizer


def public_set(name: str) -> Taxonomy:
    if name == "essli":
        paths = read_words(DATA / "essli-2008.csv").categories
        return {word: tuple(path[0].split("-")[::-1]) for word, path in paths.items()}
    classes = {}
    for word, (own,) in read_words(DATA / "bless.csv").categories.items():
        classes.setdefault(own, []).append(word)
    paths = {}
    for own, words in classes.items():
        above = ("living", "animal") if own in ANIMALS else ("living", "plant") if own in PLANTS else ("made",)
        paths |= dict.fromkeys(words, (*above, own))
    return paths


def between_halves(hierarchy: mc.ConceptHierarchy, rounds: int = 20) -> float:
    """Spearman's ρ between the pairs' heights in the trees of two random halves of the contexts; the mean of rounds."""
    measurement, random, correlations = hierarchy.measurement, np.random.default_rng(0), []
    for _ in range(rounds):
        halves = np.array_split(random.permutation(measurement.gaps), 2)
        first, second = (cophenet(measurement.join(half.mean(0)).linkage) for half in halves)
        correlations.append(spearmanr(first, second)[0])
    return np.mean(correlations)


def tree_agreement(distances: np.ndarray, hierarchy: mc.ConceptHierarchy) -> float:
    """Of Ward's tree on any `[word, word]` squared distances."""
    heights = squareform(cophenet(Reading.join(squareform(distances, checks=False)).linkage))
    nearness = nearness_of([hierarchy.categories[word] for word in hierarchy.words])
    return score_triples(-heights, nearness, np.array(hierarchy.lengths)).value


def centred_cosines(hf: Any, tokenizer: Any, hierarchy: mc.ConceptHierarchy) -> torch.Tensor:
    """`[place, layer, word, word]`, at the word's last token and at the prompt's, averaged over the contexts.

    The mean word is taken from each state first. Without that, all cosines are near 1 and say much less.
    """
    total = 0
    for context in hierarchy.contexts:
        filled = [fill_in(context, word) for word in hierarchy.words]
        rows = [[hierarchy.tokens[0], *tokenizer.encode(each.text)] for each in filled]
        word_ends = [len(tokenizer.encode(each.text[: each.spans[0][1]])) for each in filled]
        padded = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], batch_first=True)
        layers = torch.stack(hf.base_model(padded, output_hidden_states=True).hidden_states[1:])
        places = word_ends, [len(row) - 1 for row in rows]
        states = torch.stack([layers[:, range(len(rows)), place] for place in places])
        units = torch.nn.functional.normalize(states - states.mean(2, keepdim=True), dim=-1)
        total = total + units @ units.mT
    return total / len(hierarchy.contexts)


def agreement(options: Namespace) -> None:
    model, hf, tokenizer = load(options)
    for name in options.sets:
        paths = public_set(name)
        read = mc.concept_hierarchy(model, words=paths, kind="verb" if name == "essli" else "noun")
        order = read.coarse_before_fine()
        print(f"\n{name}: {read.settings}\n{read.summary()}\n{order.to_frame()}\n{order.levels}", flush=True)
        hierarchies = {"read": read}
        for method in ("paper", "raw", "stable") if options.cosines else ():
            hierarchies[method] = mc.concept_hierarchy(model, words=paths, method=method, kind=read.kind)
        rows = {name: (h.agreement().value, between_halves(h), h.structure.found) for name, h in hierarchies.items()}
        for place, cosines in zip(("word", "last token"), centred_cosines(hf, tokenizer, read), strict=True):
            rows[f"centred cosine, {place}"] = tree_agreement(1 - cosines.mean(0).numpy(), read), None, None
            best = max(tree_agreement(1 - layer.numpy(), read) for layer in cosines)
            rows[f"centred cosine, {place}, best layer"] = best, None, None
        print(pd.DataFrame(rows.values(), rows, ["agreement", "ρ of halves", "structure"]).round(3), flush=True)


def structure(options: Namespace) -> None:
    model, *_ = load(options)
    for name, words in OWN.items():
        print(name, mc.concept_hierarchy(model, words=words.split(), layers=False).structure, flush=True)


MORE_CONTEXTS = (
    "In short, the {} is a",
    "This page is about the {}, a",
    "The word {} means a",
    "Compare the {} and",
    "Suddenly the {} began to",
    "She asked whether the {} had been",
)


def nulls(options: Namespace) -> None:
    """How often a claim is made of untrained models, and of one model against itself in other contexts."""
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    config = AutoConfig.from_pretrained(options.model, num_hidden_layers=4)
    words = {"short": OWN["common animals"].split()[:8], "long": OWN["rare animals"].split()[:8]}
    verdicts = []
    for seed in range(23):
        torch.manual_seed(seed)
        untrained = mc.load(AutoModelForCausalLM.from_config(config), tokenizer=tokenizer, device="cpu")
        hierarchy = mc.concept_hierarchy(untrained, words=words)
        verdicts.append((hierarchy.agreement().verdict, hierarchy.coarse_before_fine().verdict))
    print(pd.DataFrame(verdicts, columns=["agreement", "coarse before fine"]).value_counts(), flush=True)

    model, random, contexts = load(options)[0], np.random.default_rng(0), (*CONTEXTS["noun"], *MORE_CONTEXTS)
    for count in (4, 8):
        alone = 0
        for _ in range(60):
            halves = random.permutation(contexts)[: 2 * count].reshape(2, -1).tolist()
            a, b = (mc.concept_hierarchy(model, half, EVERYDAY, layers=False) for half in halves)
            alone += " alone:" in mc.compare({"a": a, "b": b}).summary()
        print(f"{count} contexts each: splits of one alone in {alone} of 60 comparisons", flush=True)


WORKER = """
import sys
import mindcraft_tl as mc
model = mc.load(sys.argv[1], device="cpu")
for _ in sys.stdin:
    mc.concept_hierarchy(model, words=sys.argv[2])
    print(flush=True)
"""


def speed(options: Namespace) -> None:
    """The README's call, taking turns with a release that waits in another process."""
    model, *_ = load(options)
    vector = torch.randn(model.cfg.d_model) / 10

    def steer_one_prompt(resid: torch.Tensor, hook: object) -> None:
        resid[0, 1] += vector

    call = partial(mc.concept_hierarchy, model, words=EVERYDAY)
    hooks = {
        "a hook": [("blocks.4.hook_resid_post", steer_one_prompt)],
        "a hook on every block": [(lambda name: name.endswith("hook_resid_post"), steer_one_prompt)],
        "three heads ablated": mc.ablate_heads(model, [(3, 1), (7, 2), (9, 4)]),
    }
    with TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", options.release, "mindcraft_tl"], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        command = [sys.executable, "-c", WORKER, options.model, EVERYDAY]
        with subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as worker:

            def release() -> None:
                worker.stdin.write(b"\n")
                assert worker.stdout.readline()

            times = race({"release": release, "today": call, "layers=False": partial(call, layers=False)}, rounds=5)
    times |= race({name: partial(call, fwd_hooks=own) for name, own in hooks.items()}, rounds=1)
    rows = []
    for name, taken in times.items():
        ratios = {"release over it": f"{times['release'] / taken:.1f}×", "over today": f"{taken / times['today']:.1f}×"}
        rows.append({"call": name, "seconds": f"{taken:.2f}", **ratios})
    print_table(rows)


def some_words(count: int) -> list[str]:
    """Everyday words of one token or several: ours, then GPT-2's vocabulary."""
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokens = tokenizer.convert_ids_to_tokens(range(5_000, 30_000))
    words = [token[1:] for token in tokens if token[0] == "Ġ" and token[1:].isascii() and token[1:].islower()]
    return list(dict.fromkeys([*OWN["things"].split(), *OWN["common animals"].split(), *words]))[:count]


PRODUCTS = "_linear_pointwise", "_nn.linear", "addmm", "scaled_dot_product_attention"


def large(options: Namespace) -> None:
    """Time, the share of it in matrix products, and memory; then the time of each view."""
    model, *_ = load(options)
    words, profile, built = some_words(options.words), cProfile.Profile(), []
    words = {word: (word[0], word[:2]) for word in words}
    mc.concept_hierarchy(model, "The {} is", list(words)[:2])

    def build() -> None:
        built.append(profile.runcall(mc.concept_hierarchy, model, words=words, layers=not options.shape))

    peak = peak_extra_bytes(build)
    calls = pstats.Stats(profile)
    products = sum(row[2] for (_, _, name), row in calls.stats.items() if any(each in name for each in PRODUCTS))
    print(built[0].settings)
    print(f"{calls.total_tt:.1f} s, {products / calls.total_tt:.0%} in products, {peak / 1e9:.2f} GB above the model")
    for view in ("table", "summary", "_repr_mimebundle_", "explore"):
        print(f"{view}: {seconds(getattr(built[0], view)):.1f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (agreement, structure, nulls, speed, large)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--shuffled", action="store_true", help="shuffle the entries of every weight")
    parser.add_argument("--sets", nargs="+", default=["bless", "essli"], choices=["bless", "essli"])
    parser.add_argument("--cosines", action="store_true", help="also the paper's method, raw and stable")
    parser.add_argument("--release", default="63c80df", help="the commit to time against")
    parser.add_argument("--words", type=int, default=200)
    parser.add_argument("--shape", action="store_true", help="with layers=False")
    arguments = parser.parse_args()
    with torch.no_grad():
        parts[arguments.part](arguments)
