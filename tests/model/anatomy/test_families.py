"""Each family in wide use is read exactly, or refused by name from its configuration."""

import pytest
import tiny
import torch
import transformers

import mindcraft_tl as mc
from mindcraft_tl.model.anatomy.architecture import attention_layers
from mindcraft_tl.model.weights.matrices import head_weights

pytestmark = pytest.mark.model
TEXT, PAIRS = "The old pilot flew north at six.", "old/shy north/south"
TOKENS = torch.arange(2, 250, 4)[None]  # more than d_model of them, so that their values determine W_V
REASONS = {
    "deepseek-v2": "deepseek_v2 .*latent attention",
    "deepseek-v3": "deepseek_v3 .*latent attention",
    "gemma4-shared": "gemma4_text .*reuse the keys and values",
    "gemma4-keys-as-values": "gemma4_text .*keys as values",
    "gemma4-wide-heads": "gemma4_text .*size or number of their heads",
    "falcon-rw": "falcon .*ALiBi",
    "mamba": "mamba .*no causal attention",
    "nemotron-h": "nemotron_h .*no hook on its values",
    "recurrent-gemma": "recurrent_gemma .*no hook on its values",
}


def projections(hf, names):
    found = [(name, module) for name, module in hf.named_modules() if name.endswith(names)]
    return [module for name, module in found if not any(part in name for part in ("vision", "visual", "linear_attn"))]


def plain_pass(hf):
    """The logits, and for each layer with attention the input of its value projection and the values."""
    seen, config = [], hf.config
    for module in projections(hf, ("v_proj", "query_key_value")):
        module.register_forward_hook(lambda _, inputs, out: seen.append((inputs[0][0], out[0].clone())))
    logits = hf(TOKENS).logits
    if config.model_type == "falcon":  # each group of query heads is followed by its key and its value
        groups = config.num_kv_heads if config.new_decoder_architecture else 1
        seen = [(x, out.view(len(x), groups, -1, config.head_dim)[:, :, -1].flatten(1)) for x, out in seen]
    return logits, seen


@pytest.mark.parametrize("name", tiny.READABLE)
@torch.no_grad()
def test_values_and_weights_equal_plain_transformers(name, tiny_folder):
    model = mc.load(tiny_folder(name), device="cpu")
    hf = tiny.model_class(tiny.config(name)).from_pretrained(tiny_folder(name))  # with its default attention, not eager
    expected, seen = plain_pass(hf)
    logits, cache = model.run_with_cache(TOKENS, names_filter=lambda hook: hook.endswith("hook_v"), use_cache=False)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    outputs = projections(hf, ("o_proj", "attn.out_proj", "attention.out_proj", "attn.dense", "attention.dense"))
    for layer, (x, values), output in zip(attention_layers(model), seen, outputs, strict=True):
        torch.testing.assert_close(cache["v", layer][0].flatten(1), values, atol=1e-4, rtol=1e-4)
        unbiased = torch.einsum("pm,hmd->phd", x - x[0], head_weights(model, layer, "V")).flatten(1)
        torch.testing.assert_close(unbiased, values - values[0], atol=1e-4, rtol=1e-4)
        assert head_weights(model, layer, "O").flatten(0, 1).equal(output.weight.T)


@pytest.mark.parametrize("name", tiny.REFUSED)
def test_refused_from_the_configuration_alone(name, tmp_path):
    tiny.config(name).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=REASONS[name]):
        mc.load(tmp_path)


@tiny.needs_hooked
@pytest.mark.parametrize("name", tiny.NEED_VERSION_4)
def test_refused_before_transformer_lens_4(name, tmp_path):
    tiny.config(name).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="needs TransformerLens 4"):
        mc.load(tmp_path)


@pytest.mark.parametrize("name", ["deepseek-v3", "gemma4-shared"])
def test_refused_in_memory_and_in_a_users_own_bridge(name, tiny_folder):
    from transformer_lens.model_bridge import TransformerBridge

    with pytest.raises(ValueError, match=REASONS[name]):
        mc.load(tiny.plain_model(tiny_folder(name)))
    with pytest.raises(ValueError, match=REASONS[name]):
        mc.concept_tree(TransformerBridge.boot_transformers(str(tiny_folder(name)), device="cpu"), TEXT, PAIRS)


def test_a_family_that_transformer_lens_does_not_know(tmp_path):
    transformers.CTRLConfig().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="ctrl model, which this version of TransformerLens does not know"):
        mc.load(tmp_path)
