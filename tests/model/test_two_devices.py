"""Loading onto accelerators, and every public call there. Each test runs in the process that has the simulated two."""

import os
from functools import cache
from unittest import mock

import peft
import pytest
import tiny
import torch
import two_devices
from public_calls import CALLS, PAIRS, TEXT

import mindcraft_tl as mc
from mindcraft_tl.model.identity import provenance

pytestmark = pytest.mark.skipif(not two_devices.AVAILABLE, reason="this PyTorch has no Python back end")


@pytest.fixture(scope="module")
def there():
    with two_devices.process() as process:
        yield lambda check, *arguments: process.submit(check, *arguments).result()


def spread(folder):
    return mc.load(folder, device_map=two_devices.spread(tiny.config("gemma")))


def _rules():
    host = torch.arange(6.0).view(2, 3)
    with two_devices.copies() as copies:
        first, second = host.to("sim:0"), host.to("sim:1")
        assert (second @ second.T)[torch.tensor([1])].sum().item() == 64
    assert (copies["to_device"], copies["to_host"]) == (3, 1)
    for mixed in (lambda: first + second, lambda: first @ host.T, lambda: host[first.long()[0]], first.numpy):
        with pytest.raises((RuntimeError, TypeError), match="device"):
            mixed()


def test_the_simulation_has_cudas_rules(there):
    there(_rules)


@cache
def _models(folder):
    return {"cpu": mc.load(folder, device="cpu"), "one": mc.load(folder, device="sim:1"), "two": spread(folder)}


def _call(call, folder, out):
    """A model on one device runs on a twin, and a spread one does not."""
    expected = CALLS[call](_models(folder)["cpu"], out / "cpu")
    for where in ("one", "two"):
        found = CALLS[call](_models(folder)[where], out / where)
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3, equal_nan=True)  # also checks the device


@pytest.mark.parametrize("call", CALLS)
def test_every_call_on_one_device_and_on_two_with_tied_embeddings(call, there, tiny_folder, tmp_path):
    there(_call, call, tiny_folder("gemma"), tmp_path)


def _straight(folder, adapter):
    two_devices.Accelerator.asked.clear()
    with mock.patch.object(torch.nn.Module, "_apply", side_effect=AssertionError("a whole module was moved")):
        model = mc.load(folder, device="sim:1")
    assert two_devices.Accelerator.asked == {"sim:1"}
    assert {str(each.device) for each in model.original_model.parameters()} == {"sim:1"}
    assert model.blocks[0].attn.v.original_component.weight.is_contiguous()
    assert provenance(model).same_weights(provenance(mc.load(folder, device="cpu")))
    tuned = [mc.concept_tree(mc.load(adapter, device=each), TEXT, PAIRS, "stable") for each in ("sim:1", "cpu")]
    torch.testing.assert_close(tuned[0].scores, tuned[1].scores, atol=1e-4, rtol=0)


def test_weights_go_straight_to_their_device_and_no_other_is_touched(there, tiny_folder, tmp_path):
    lora = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    peft.get_peft_model(tiny.plain_model(tiny_folder("gpt2")), lora).save_pretrained(tmp_path)
    there(_straight, tiny_folder("gpt2"), tmp_path)


def _memory(folder):
    with mock.patch.multiple(two_devices.Accelerator, free=1000, cached=0), mock.patch("gc.collect") as collect:
        with pytest.raises(ValueError, match="will not fit.* sim:0 has 0.0 GB free"):
            mc.load(folder, device="sim:0")
        collect.side_effect = lambda: setattr(two_devices.Accelerator, "cached", 10**9)
        assert provenance(mc.load(folder, device="sim:0")).device == "sim"


def test_the_memory_of_a_deleted_model_counts_as_free(there, tiny_folder):
    there(_memory, tiny_folder("llama"))


def _ranks(folder):
    with mock.patch("transformer_lens.utilities.get_device", lambda: "sim"):
        for rank, device, expected in [("1", None, 1), ("1", "sim", 1), ("2", None, 0), ("1", "sim:0", 0)]:
            with mock.patch.dict(os.environ, LOCAL_RANK=rank):
                assert mc.load(folder, device=device).W_E.device.index == expected


def test_each_rank_loads_onto_its_own_device(there, tiny_folder):
    there(_ranks, tiny_folder("llama"))


def _hashing(folder):
    model, on_cpu = mc.load(folder, device="sim:0"), mc.load(folder, device="cpu")
    mc.value_spectrum(model, 1)
    with two_devices.copies() as copies:
        mc.value_spectrum(model, 1)
    assert copies["to_host"] == 1 and copies["bytes_to_host"] < model.blocks[1].attn.W_V.nbytes / 8
    for edit in (lambda w: w[3, 5].add_(0.5), lambda w: w[:, :2].neg_(), lambda w: w.copy_(w.flip(0))):
        for each in (model, on_cpu):
            edit(each.blocks[1].attn.v.original_component.weight.data)
        torch.testing.assert_close(vars(mc.value_spectrum(model, 1, 0)), vars(mc.value_spectrum(on_cpu, 1, 0)))


def test_w_v_stays_on_the_device_until_it_is_edited(there, tiny_folder):
    there(_hashing, tiny_folder("llama"))
