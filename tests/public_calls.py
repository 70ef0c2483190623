"""Each public call that runs a model, as a function from a tiny model and a free path to its numbers."""

import pandas as pd
import torch

import mindcraft_tl as mc
from mindcraft_tl.hierarchy.moving import split_direction

TEXT, PAIRS = "The old pilot flew north at six.", "old/shy pilot/goose north/south"
CONTEXTS = ["An {} dog ran.", "My {} cat sat.", "No {} fox hid.", "One {} hen ate."]
HEADS = [(1, 0), (2, 3)]
OTHERS = dict.fromkeys(PAIRS.split(), ["red", "tall"])
QUESTIONS = [("cats", "cat", "oxen", "ox"), ("oxen", "ox", "hens", "hen"), ("hens", "hen", "cats", "cat")]
TOKENS = torch.randint(2, 256, (2, 3, 12), generator=torch.Generator().manual_seed(0))


def tree(model, **options):
    return mc.concept_tree(model, TEXT, PAIRS, method="stable", **options)


def frame(result):
    """The numbers in its table. Printing it computes the rest."""
    table = result.to_frame() if repr(result) and hasattr(result, "notes") else result
    return torch.from_numpy(table.select_dtypes("number").to_numpy(float, na_value=-1, copy=True))


def flow(model):
    found = mc.concept_flow(model, "An ox ran by", "ox/hen", components="words")
    return frame(found), found.heads, found.mlps, found.word_heads


def read_tree(model, _):
    found = mc.concept_tree(model, "An ox ran", "ox/hen", "read")
    return found.distances, found.readers(model, "ox/hen", layers=[1]).shares


def circuit(model, _):
    found = mc.circuit_check(model, [*HEADS, (1, "mlp")], ["An ox ran", "My ox sat"], "ox/ax", n_random=1)
    return found.enough, found.needed, found.alone


def steered_text(model, _):
    return frame(mc.steer(model, mc.concept_direction(model, CONTEXTS, "old/shy"), "An", 1, 2, max_new_tokens=2))


def steering(model, _):
    return mc.steering_check(model, mc.concept_direction(model, CONTEXTS, "old/shy"), CONTEXTS[:2]).steered


def moved_split(model, _):
    hierarchy = mc.concept_hierarchy(model, "a {} is", ["cat", "cot", "dog", "dig"], layers=False)
    sides = ["cat", "cot"], ["dog", "dig"]
    return mc.split_check(model, hierarchy, sides, 1).curves, split_direction(model, hierarchy, sides).after_blocks


def study(model, folder):
    rows = pd.DataFrame({"text": [TEXT] * 2, "word": ["old", "north"], "replacement": ["shy", "south"]})
    return mc.study(model, rows, folder, method="stable").scores


CALLS = {
    "tree": lambda model, _: tree(model).head_scores,
    "spectrum": lambda model, _: mc.value_spectrum(model, 1).values,
    "causal check": lambda model, _: mc.causal_check(model, tree(model)).output_kl,
    "propagation": lambda model, _: mc.propagation(model, tree(model)).value_cosine,
    "additivity": lambda model, _: mc.additivity(model, tree(model), "old/shy", "north/south").error,
    "steering": steering,
    "scan": lambda model, _: mc.scan_heads(model, *TOKENS, TOKENS[0, :, 0], metric="logprob"),
    "lens": lambda model, _: mc.lens(model, HEADS).matrix,
    "lens tree": lambda model, _: mc.lens_tree(model, TEXT, PAIRS, {"own": mc.lens(model, HEADS)}).scores,
    "ablation": lambda model, _: tree(model, fwd_hooks=mc.ablate_heads(model, HEADS, CONTEXTS, mean="overall")).scores,
    "patching": lambda model, _: tree(model, fwd_hooks=mc.patch_heads(model, HEADS, "A source")).scores,
    "study": study,
    "causal tree": lambda model, _: mc.concept_tree(model, TEXT, PAIRS, "causal", answers=("at", "x")).scores,
    "read tree": read_tree,
    "paths": lambda model, _: mc.concept_paths(model, ["An ox"]),
    "attention": lambda model, _: mc.head_attention(model, "An ox", HEADS).patterns,
    "flow": lambda model, _: flow(model),
    "analogies": lambda model, _: frame(mc.analogies(model, QUESTIONS, mc.lens(model, HEADS), controls=1).best()),
    "analogy": lambda model, _: frame(mc.analogy(model, "cats - cat + ox", ["oxen", "hen"])),
    "lens table": lambda model, _: frame(mc.lens(model, HEADS).low_rank(9).read(model, "A hen", top=1)),
    "stability": lambda model, _: frame(mc.stability(model, tree(model), prefixes=["So. "])),
    "verdicts": lambda model, _: frame(mc.verdicts(model, tree(model), n=2, prefixes=["So. ", "Hm. "])),
    "controls": lambda model, _: frame(mc.controls(model, tree(model), n_bases=2, replacements=OTHERS)),
    "hierarchy": lambda model, _: frame(mc.concept_hierarchy(model, "a {}.", ["cat", "dog", "tax"])),
    "hooked hierarchy": lambda model, _: (
        mc.concept_hierarchy(
            model,
            ["a {}.", "the {} is"],
            ["cat", "dog", "tax"],
            fwd_hooks=mc.ablate_heads(model, HEADS, CONTEXTS, mean="overall"),
        ).distances
    ),
    "moved split": moved_split,
    "probe": lambda model, _: mc.probe_check(model, CONTEXTS, "cat/dog").accuracy,
    "circuit": circuit,
    "steered text": steered_text,
    "highlight": lambda model, _: frame(mc.highlight(model, mc.concept_tree(model, "An ox ran", "ox/hen"))),
    "relations": lambda model, _: [frame(mc.embedding_distance(model, tree(model))), frame(mc.sharpness(tree(model)))],
    "heads": lambda model, _: frame(mc.find_heads(model, n_token=2, n_concept=2, entities=["ab", "cd"])),
}
