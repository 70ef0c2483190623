import numpy as np
import plain
import pytest
import torch
from explained import assert_explained
from pictures import assert_legible

import mindcraft_tl as mc

pytestmark = pytest.mark.model
CONTEXTS = ["I saw a {} today.", "The cat sat there.", "One {} ran off.", "My {} is asleep.", "A {} and a hen."]
TEXTS = [context.replace("{}", "cat") for context in CONTEXTS]
HOOKS = {"residual": "hook_resid_pre", "value": "attn.hook_v"}


@torch.no_grad()
def last(model, text, space, hooks=()):
    """[layer, width]"""
    seen = []
    readers = [
        (f"blocks.{n}.{HOOKS[space]}", lambda x, hook: seen.append(x[0, -1].flatten().numpy())) for n in range(4)
    ]
    model.run_with_hooks(text, fwd_hooks=[*hooks, *readers])
    return np.array(seen)


def sides(model, space):
    return [np.array([last(model, text.replace("cat", word), space) for text in TEXTS]) for word in ("cat", "wolf")]


@pytest.mark.parametrize("space", HOOKS)
def test_a_direction_is_the_mean_difference_and_its_hooks_add_and_remove_it(model, space):
    direction, (a, b) = mc.concept_direction(model, CONTEXTS, "cat/wolf"), sides(model, space)
    mean = (b - a).mean(0)
    np.testing.assert_allclose(getattr(direction, space).flatten(1), mean, atol=1e-4)
    consistency = np.linalg.norm(mean[2]) / np.linalg.norm((b - a)[:, 2], axis=-1).mean()
    assert direction.to_frame()[f"{space}_consistency"][2] == pytest.approx(consistency, abs=1e-4)

    added = last(model, TEXTS[0], space, [direction.add(2, -1.5, space=space)])
    np.testing.assert_allclose(added[2], a[0, 2] - 1.5 * mean[2], atol=1e-4)
    removed = last(model, TEXTS[0], space, [direction.remove(2, space=space)])
    np.testing.assert_allclose(removed[2], a[0, 2] - mean[2] * (a[0, 2] @ mean[2]) / (mean[2] @ mean[2]), atol=1e-4)
    np.testing.assert_allclose(last(model, TEXTS[0], space, [direction.remove(0, space=space)]), a[0])  # none there yet
    assert_legible(direction.plot())
    assert_explained(direction)


@pytest.mark.parametrize("space", HOOKS)
@torch.no_grad()
def test_steering_equals_running_the_hook(model, space):
    direction = mc.concept_direction(model, CONTEXTS[:3], "cat/wolf")
    result = mc.steering_check(model, direction, CONTEXTS[3:], space=space, strength=0.5)

    def total_kl(hooks):
        outputs = [
            (model(text.replace("cat", "wolf")), model.run_with_hooks(text, fwd_hooks=hooks)) for text in TEXTS[3:]
        ]
        return sum(
            (q[0, -1].softmax(-1) * (q[0, -1].log_softmax(-1) - p[0, -1].log_softmax(-1))).sum() for q, p in outputs
        )

    expected = [1 - total_kl([direction.add(layer, 0.5, space=space)]) / total_kl([]) for layer in range(4)]
    np.testing.assert_allclose(result.steered, expected, atol=2e-3)
    unmoved = mc.steering_check(model, direction, CONTEXTS[3:], space=space, strength=0, n_random=1)
    np.testing.assert_allclose(unmoved.steered, 0, atol=1e-3)
    assert_explained(result)
    assert result.random.equal(mc.steering_check(model, direction, CONTEXTS[3:], space=space, strength=0.5).random)
    assert_legible(result.plot())


def test_random_directions_have_the_same_norm():
    from mindcraft_tl.steering.check import with_random

    vectors = torch.arange(24.0).view(2, 3, 4)
    twins = with_random(vectors, 5, seed=0)
    torch.testing.assert_close(twins.flatten(2).norm(dim=-1), vectors.flatten(1).norm(dim=-1).expand(6, 2))
    assert twins[0].equal(vectors) and not twins[1].allclose(twins[2])


def test_steering_gpt2_beats_random_directions_in_a_new_context(gpt2):
    contexts = ["They moved to {} and soon spoke", "A cook from {} usually speaks", "In {}, the signs are written in"]
    result = mc.steering_check(
        gpt2, mc.concept_direction(gpt2, contexts, "Paris/Rome"), "She grew up in {} and speaks fluent"
    )
    assert result.steered[-1] > 0.5 > 0.2 > result.random[:, -1].max()


def test_additivity(model):
    tree = mc.concept_tree(model, "The cat bit a hen.", ["cat/hen", "hen/fox", "cat bit/owl ate"])
    result = mc.additivity(model, tree, "cat/hen", "hen/fox")
    base, a, b, both = (
        last(model, f"The {x} bit a {y}.", "residual")[1:]
        for x, y in (("cat", "hen"), ("hen", "hen"), ("cat", "fox"), ("hen", "fox"))
    )
    norm = np.linalg.norm(both - base, axis=-1)
    np.testing.assert_allclose(result.error[1:], np.linalg.norm(both - a - b + base, axis=-1) / norm, atol=1e-3)
    np.testing.assert_allclose(result.cosine[1:], plain.raw_scores(both - base, a + b - 2 * base), atol=1e-3)
    assert result.to_frame().error.isna().tolist() == [True, False, False, False]
    assert_legible(result.plot())
    with pytest.raises(ValueError, match="same words"):
        mc.additivity(model, tree, "cat/hen", "cat bit/owl ate")


def test_the_probe_is_scored_on_contexts_it_has_not_seen(model):
    result, (a, b) = mc.probe_check(model, CONTEXTS, "cat/wolf"), sides(model, "residual")
    right = np.zeros(4)
    for held in range(5):
        means = [np.delete(side, held, axis=0).mean(0) for side in (a, b)]
        for label, side in enumerate((a, b)):
            right += np.argmin([np.linalg.norm(side[held] - mean, axis=-1) for mean in means], axis=0) == label
    np.testing.assert_allclose(result.accuracy, right / 10, atol=1e-6)
    assert result.branch_layers == {t: mc.concept_tree(model, t, "cat/wolf").branch_layers["cat/wolf"] for t in TEXTS}
    assert_legible(result.plot())


@pytest.mark.parametrize(
    ("contexts", "message"),
    [
        (CONTEXTS[:3], "from 4 to"),
        ([*CONTEXTS, TEXTS[0]], "repeated"),
        ([*CONTEXTS, "no pet"], "In the context 'no pet'"),
    ],
)
def test_bad_contexts(model, contexts, message):
    with pytest.raises(ValueError, match=message):
        mc.probe_check(model, contexts, "cat/wolf")


def test_a_direction_from_other_weights_under_the_same_name_is_refused(load_tiny):
    model, revised = load_tiny("llama"), load_tiny("llama")
    with torch.no_grad():
        next(each for name, each in revised.named_parameters() if "mlp" in name and each.ndim == 2).mul_(1.01)
    direction = mc.concept_direction(model, "a {} sat", "cat/dog")
    assert mc.steering_check(load_tiny("llama"), direction, "my {} ran").steered.isfinite().all()
    with pytest.raises(ValueError, match="weights differ"):
        mc.steering_check(revised, direction, "my {} ran")
