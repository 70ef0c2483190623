"""The user's model is left as it was found, and twins compute what it does."""

import gc
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch

import mindcraft_tl as mc
from mindcraft_tl.model.fast.twin import Twin
from mindcraft_tl.model.forward import ModelSnapshot
from mindcraft_tl.model.read import read
from mindcraft_tl.model.setup import Setup
from tests.model.test_hooks import HOOKS, PAIRS, TEXT, state

pytestmark = pytest.mark.model


def scores(model, method="raw", hooks=()):
    return mc.concept_tree(model, TEXT, PAIRS, method, fwd_hooks=hooks).scores


def gradients(model):
    loss = model(TEXT).square().mean()
    weights = [each for each in model.parameters() if each.requires_grad]
    return [each for each in torch.autograd.grad(loss, weights, allow_unused=True) if each is not None]


def test_threads_take_turns_and_get_what_they_get_alone(model):
    calls = [
        ("raw", []),
        ("raw", [HOOKS["head"]]),
        ("causal", []),
        ("causal", [HOOKS["mean"]]),
        ("raw", [HOOKS["mean"]]),
    ]
    expected, alone, before = gradients(model), [scores(model, *call) for call in calls], state(model)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda call: scores(model, *call), calls * 3))
    torch.testing.assert_close(together, alone * 3)
    assert state(model) == before
    torch.testing.assert_close(gradients(model), expected)


def interrupted(call, at):
    """Run `call` with Ctrl-C at its `at`-th call or return, and give how many there were until it ended."""
    events = 0

    def count(frame, event, argument):
        nonlocal events
        if event in ("call", "return", "c_return") and not frame.f_code.co_flags & 0x20:  # not as a generator closes
            events += 1
            if events == at:
                raise KeyboardInterrupt

    gc.disable()
    sys.setprofile(count)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
        gc.enable()
    return events


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("name", "hooks"), [("gpt2", []), ("gpt2", [HOOKS["head"]]), ("mistral-window", [])])
def test_an_interrupt_anywhere_leaves_nothing_behind(load_tiny, name, hooks):
    model, site = load_tiny(name), "hook_resid_post" if name == "gpt2" else "ln1.hook_normalized"
    prompt = model.to_tokens("Tide")
    expected = model.eval()(prompt)

    def call():
        read(Setup(model, fwd_hooks=hooks), [tuple(prompt[0].tolist())], [site])

    model.train()
    before, total, rng = state(model), interrupted(call, 0), random.Random(0)
    for at in [*rng.sample(range(1, total), 60), *rng.sample(range(total - total // 8, total), 40)]:
        interrupted(call, at)
        assert state(model) == before and torch.is_grad_enabled() and getattr(model, "context_level", 0) == 0
    torch.testing.assert_close(model.eval()(prompt), expected)


def test_a_hook_that_is_left_over_is_inert(model):
    expected, snapshot = model(TEXT), ModelSnapshot(model)
    hook = snapshot.guarded(lambda z, hook: z * 0)
    snapshot.run(lambda: None)
    model.add_hook("blocks.1.attn.hook_z", hook)
    assert model(TEXT).equal(expected)


@pytest.mark.parametrize("name", [name for name in tiny.ARCHITECTURES if name != "bloom"])
def test_a_twin_gives_what_the_model_does_at_every_site_it_offers(name, tiny_folder):
    model = mc.load(tiny_folder(name), device="cpu")
    with torch.no_grad():
        model.blocks[1].attn.v.original_component.weight.mul_(1.5)  # an edit must reach the twin
        setup, offered = Setup(model), Twin(model).points
        prompts = setup.tokens([TEXT, TEXT.replace("old", "shy")])
        cache = model.run_with_cache(torch.tensor(prompts))[1]
    sites = {
        point: key[9:]
        for key, point in model.hook_dict.items()
        if key.startswith("blocks.0.") and point in offered and key in cache and "_norm." not in key
    }
    assert setup.twinned and Twin(model).offers(sites) and len(sites) >= 18
    for site in sites.values():
        (found,) = read(setup, prompts, [site], [[-3, -1]] * 2)
        expected = torch.stack([cache[f"blocks.{layer}.{site}"][:, [-3, -1]].flatten(0, 1) for layer in range(4)], 1)
        torch.testing.assert_close(found.flatten(2), expected.flatten(2), atol=2e-4, rtol=1e-4, msg=site)


@pytest.mark.parametrize("allow", ["older", "newer"])
def test_tf32_is_off_in_a_pass_and_back_on_after_it(allow, model, request):
    products, seen = torch.backends.cuda.matmul, []
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    setattr(products, *{"older": ("allow_tf32", True), "newer": ("fp32_precision", "tf32")}[allow])
    scores(model, hooks=[("blocks.0.hook_mlp_out", lambda out, hook: seen.append(products.allow_tf32))])
    assert set(seen) == {False} and products.fp32_precision == "tf32"


@pytest.mark.parametrize("method", ["raw", "causal"])
def test_fresh_noise_is_refused_and_seeded_noise_is_not(method, model):
    def seeded(x, hook):
        torch.manual_seed(0)
        return x + torch.randn_like(x)

    with pytest.raises(ValueError, match="outside the hook"):
        scores(model, method, [("blocks.0.hook_resid_pre", lambda x, hook: x + torch.randn_like(x))])
    first, second = (scores(model, method, [("blocks.0.hook_resid_pre", seeded)]) for _ in range(2))
    assert first.equal(second)
