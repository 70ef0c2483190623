"""Each family in wide use is read exactly, or refused by name from its configuration."""

import pytest
import tiny
import torch
import transformers

import mindcraft_tl as mc
from mindcraft_tl.model import anatomy as families
from mindcraft_tl.model.anatomy import attention_layers
from mindcraft_tl.model.outputs import decode_states
from mindcraft_tl.model.setup import Setup
from mindcraft_tl.model.weights import head_weights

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
    assert not Setup(model).hooked  # none of the libraries' own code passes for the user's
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
    with pytest.raises(ValueError, match="ctrl model, which TransformerLens cannot wrap"):
        mc.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "misread", "read"),
    [("cohere", "4.1.0", "4.2.0"), ("cohere2", "4.0.0", "4.10"), ("falcon-40b", "4.3.0", "4.5.0")],
)
def test_refused_on_the_releases_that_misread_it(name, misread, read, monkeypatch):
    monkeypatch.setattr(families, "version", lambda _: read)
    families.check_family(name, tiny.config(name))
    monkeypatch.setattr(families, "version", lambda _: misread)
    with pytest.raises(ValueError, match=f"{misread} misreads it"):
        families.check_family(name, tiny.config(name))


def test_a_decoder_that_is_set_to_see_both_ways(tiny_folder):
    model, hf = mc.load(tiny_folder("llama")), tiny.plain_model(tiny_folder("llama"))
    hf.config.is_causal = model.original_model.config.is_causal = False
    for call in (lambda: mc.load(hf), lambda: mc.concept_tree(model, TEXT, PAIRS)):
        with pytest.raises(ValueError, match="not a decoder-only model with causal attention"):
            call()


@torch.no_grad()
def test_states_are_decoded_through_a_prediction_head():
    sizes = {"vocab_size": 264, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    special = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1)
    config = transformers.AutoConfig.for_model("modernbert-decoder", **sizes, **special)
    hf = transformers.AutoModelForCausalLM.from_config(config).eval()
    model, seen = mc.load(hf, tokenizer=tiny.tokenizer()), []
    hf.model.final_norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    expected = hf(TOKENS).logits[0].log_softmax(-1)
    torch.testing.assert_close(decode_states(model, seen[0]), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["olmo", "mpt"])
def test_heads_that_clamp_their_values_have_no_lens(name):
    config = tiny.config(name)
    getattr(config, "attn_config", config).clip_qkv = 8.0
    model = mc.load(transformers.AutoModelForCausalLM.from_config(config), tokenizer=tiny.tokenizer())
    with pytest.raises(ValueError, match="clamps its values to ±8"):
        mc.lens(model, [(0, 0)])
