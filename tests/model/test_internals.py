"""Where a library changes something private that we lean on, the answer is exact or there is an error."""

import dis
import gc
import inspect
from types import SimpleNamespace

import pytest
import tiny
import torch
from transformers import GenerationMixin

import mindcraft_tl as mc
from mindcraft_tl.model.anatomy import is_bridge
from mindcraft_tl.model.fast import internals, twin
from tests.model.test_hooks import PAIRS, TEXT

pytestmark = pytest.mark.model
GREEDY = {"max_new_tokens": 3, "do_sample": False, "verbose": False}
UNEVEN = ["a cat", "one much longer text"]


def direction_of(model):
    return mc.concept_direction(model, ["so sad"], ["so glad"])


def scores(model, hooks=()):
    return mc.concept_tree(model, TEXT, PAIRS, "raw", fwd_hooks=hooks).scores


def rename_variable(monkeypatch, method, name):
    """The method computes what it did, as it would after a library's own renaming."""
    function = inspect.unwrap(method)
    code = function.__code__
    assert name in code.co_varnames + code.co_cellvars
    changes = {
        field: tuple("renamed" if variable == name else variable for variable in getattr(code, field))
        for field in ("co_varnames", "co_cellvars")
    }
    monkeypatch.setattr(function, "__code__", code.replace(**changes))


def test_renamed_tokens_are_an_error_but_not_in_our_own_calls(model, monkeypatch):
    direction = direction_of(model)
    hook = direction.add(after_block=1, strength=3)

    def our_calls():
        texts = mc.steer(model, direction, TEXT, 1, [3], max_new_tokens=3).to_frame()
        return scores(model, hook).tolist(), texts.to_json()

    expected = our_calls()
    name = "input_ids" if is_bridge(model) else "tokens"
    rename_variable(monkeypatch, type(model).forward, name)
    with pytest.raises(RuntimeError, match=f"forward has no variable '{name}'.*which tokens"):
        model.run_with_hooks(UNEVEN, fwd_hooks=[hook])
    assert our_calls() == expected


@pytest.mark.parametrize("method", ["generate", "generate_stream"])
def test_a_changed_generation_is_an_error(model, method, monkeypatch):
    hook = direction_of(model).add(after_block=1)
    rename_variable(monkeypatch, getattr(type(model), method), "finished_sequences")
    with model.hooks(fwd_hooks=[hook]), pytest.raises(RuntimeError, match="no variable 'finished_sequences'"):
        list(getattr(model, method)(TEXT, **GREEDY))


@pytest.mark.parametrize("name", ["prepared_stopping_criteria", "model_kwargs"])
def test_a_changed_generation_in_transformers_is_an_error(name, tiny_folder, monkeypatch):
    model = mc.load(tiny_folder("llama"), device="cpu")
    hook = direction_of(model).add(after_block=1)
    rename_variable(monkeypatch, GenerationMixin.generate, name)
    with model.hooks(fwd_hooks=[hook]), pytest.raises(RuntimeError, match=f"no variable '{name}'"):
        model.hf_generate(TEXT, max_new_tokens=2)


def test_calls_that_no_longer_show_on_the_stack_are_an_error(model, monkeypatch):
    hook = direction_of(model).add(after_block=1)
    with monkeypatch.context() as patch:
        stream = type(model).generate_stream
        patch.setattr(type(model), "generate_stream", lambda *args, **options: stream(*args, **options))
        with pytest.raises(RuntimeError, match="generate_stream leaves its work"):
            model.run_with_hooks(TEXT, fwd_hooks=[hook])
    forward = inspect.unwrap(type(model).forward)
    monkeypatch.setattr(forward, "__code__", forward.__code__.replace(co_name="_forward"))
    with pytest.raises(RuntimeError, match="run_with_hooks does not call forward"):
        model.run_with_hooks(TEXT, fwd_hooks=[hook])


@pytest.mark.parametrize("use_cache", [True, False])
def test_positions_skip_the_padding_in_the_generate_of_transformers(use_cache, tiny_folder):
    model = mc.load(tiny_folder("llama"), device="cpu")
    hook = direction_of(model).add(after_block=1, strength=3, pos=[2, -1])
    short, long = (model.to_tokens(text) for text in UNEVEN)
    padded = torch.cat([torch.nn.functional.pad(short, (long.shape[1] - short.shape[1], 0), value=1), long])
    options = {"max_new_tokens": 3, "do_sample": False, "stop_at_eos": False, "output_logits": True}
    with model.hooks(fwd_hooks=[hook]):
        alone = model.generate(short, verbose=False, **options)
        batch = model.hf_generate(padded, attention_mask=(padded != 1).long(), use_past_kv_cache=use_cache, **options)
    torch.testing.assert_close(torch.stack(batch.logits)[:, :1], torch.stack(alone.logits), atol=1e-4, rtol=0)


def test_two_streams_keep_their_own_positions_and_leave_no_notes(model):
    def streams():
        options = GREEDY | {"stop_at_eos": False, "max_tokens_per_yield": 1, "return_type": "tokens"}
        return [model.generate_stream(model.to_tokens(text), **options) for text in UNEVEN]

    gc.collect()
    before = len(internals._notes)
    with model.hooks(fwd_hooks=[direction_of(model).add(after_block=1, strength=9, pos=slice(7, None))]):
        in_turn = list(zip(*map(list, streams()), strict=True))
        interleaved = list(zip(*streams(), strict=True))
    torch.testing.assert_close(interleaved, in_turn)
    gc.collect()
    assert len(internals._notes) == before


@torch.no_grad()
def test_a_hook_in_our_pass_may_steer_a_padded_batch_on_another_model(load_tiny):
    model, other = load_tiny("llama"), load_tiny("llama")
    hook = direction_of(other).add(after_block=1, strength=3)
    inside = []
    scores(
        model,
        ("hook_embed", lambda x, hook, steer=hook: inside.append(other.run_with_hooks(UNEVEN, fwd_hooks=[steer]))),
    )
    assert inside[0].equal(other.run_with_hooks(UNEVEN, fwd_hooks=[hook]))


def test_a_global_that_a_wrapper_reads_is_part_of_the_model(model, monkeypatch):
    namespace = {"__name__": "notebook", "usual": model.blocks[1].mlp.forward, "strength": 1.5}
    vars(model.blocks[1].mlp)["forward"] = eval("lambda x: usual(x) * strength", namespace)

    def fingerprint():
        return mc.concept_tree(model, TEXT, PAIRS[:1], "raw").provenance.code

    before = fingerprint()
    namespace["strength"] = 2.5
    assert fingerprint() != before
    monkeypatch.delitem(dis.opmap, "LOAD_GLOBAL")
    with pytest.raises(RuntimeError, match="settings of a wrapper cannot be found"):
        fingerprint()


CHANGED_OPERATORS = {
    "gone": object(),
    "other arguments": SimpleNamespace(_linear_pointwise=lambda x, weight: x @ weight.T),
    "another meaning": SimpleNamespace(_linear_pointwise=lambda x, weight, *rest: x @ weight),
}


@pytest.mark.parametrize("change", CHANGED_OPERATORS)
def test_a_changed_private_operator_is_not_used(change, model, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")  # where oneDNN is used
    expected = scores(model)
    monkeypatch.setattr(torch.ops, "mkldnn", CHANGED_OPERATORS[change])
    torch.testing.assert_close(scores(model), expected)


@pytest.mark.parametrize("method", ["raw", "causal"])
def test_an_unknown_fused_layer_runs_on_the_model(method, tiny_folder, monkeypatch):
    model = mc.load(tiny_folder("gpt2"), device="cpu")
    with torch.no_grad():
        model.blocks[1].attn.v.original_component.weight.mul_(3)  # the fused layer does not see this edit
    expected = mc.concept_tree(model, TEXT, PAIRS, method).scores
    monkeypatch.delitem(twin.FUSED, "c_attn")
    torch.testing.assert_close(mc.concept_tree(model, TEXT, PAIRS, method).scores, expected, atol=1e-4, rtol=0)


@tiny.needs_hooked
def test_without_its_position_tables_a_model_is_not_packed(tiny_folder, monkeypatch):
    monkeypatch.setattr(twin, "position_tables", lambda model: {})
    assert mc.concept_tree(tiny.hooked_model(tiny_folder("llama")), TEXT, PAIRS).run.layout == "batched"
