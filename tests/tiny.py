"""Tiny random models with a byte-level tokenizer, as `transformers` folders and as `HookedTransformer`s."""

from importlib.metadata import version

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

HAS_HOOKED = int(version("transformer_lens").split(".")[0]) < 4
needs_hooked = pytest.mark.skipif(not HAS_HOOKED, reason="HookedTransformer needs TransformerLens 3.9")

GROUPED = {"num_key_value_heads": 2, "intermediate_size": 64}
ARCHITECTURES = {
    "gpt2": ("gpt2", {}),
    "neox": ("gpt_neox", {"intermediate_size": 64}),
    "llama": ("llama", GROUPED),
    "llama-dynamic": (
        "llama",
        GROUPED | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
    ),
    "qwen2": ("qwen2", GROUPED),
    "qwen3": ("qwen3", GROUPED | {"head_dim": 12}),
    "mistral": ("mistral", GROUPED | {"sliding_window": 64}),
    "mistral-window": ("mistral", GROUPED | {"sliding_window": 8}),
    "gemma": ("gemma", GROUPED | {"head_dim": 32}),
    "gemma2": ("gemma2", GROUPED | {"head_dim": 16, "query_pre_attn_scalar": 16}),
    "gemma2-window": ("gemma2", GROUPED | {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8}),
    "gemma3": ("gemma3_text", GROUPED | {"head_dim": 16, "query_pre_attn_scalar": 16}),
    "phi3": ("phi3", GROUPED),
    "bloom": ("bloom", {}),
}
HYBRIDS = {  # with attention in layers 1 and 3
    "lfm2": ("lfm2", GROUPED | {"layer_types": ["conv", "full_attention"] * 2}),
    "jamba": (
        "jamba",
        GROUPED | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
    ),
}


def tokenizer():
    vocabulary = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "<s>{% for m in messages %}[{{ m.content }}]{% endfor %}{% if add_generation_prompt %}>{% endif %}"
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


def save_model(name, folder, width=48):
    """Write the model to `folder`. Biases and norms are random too, so that leaving one out shows."""
    model_type, settings = (ARCHITECTURES | HYBRIDS)[name]
    common = {"vocab_size": 264, "hidden_size": width, "num_hidden_layers": 4, "num_attention_heads": 4}
    special = {"max_position_embeddings": 256, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    torch.manual_seed(0)
    hf = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **common, **special, **settings))
    with torch.no_grad():
        for parameter in hf.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    hf.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def plain_model(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")


def hooked_model(folder, **changes):
    """The Llama, Mistral, Qwen2 or GPT-2 in `folder` as a `HookedTransformer` with raw weights."""
    from transformer_lens import HookedTransformer, HookedTransformerConfig
    from transformer_lens.pretrained import weight_conversions
    from transformers import AutoTokenizer

    hf = plain_model(folder)
    config = hf.config
    d_head = config.hidden_size // config.num_attention_heads
    settings = {"d_mlp": 4 * config.hidden_size, "act_fn": "gelu_new"}
    if config.model_type != "gpt2":
        settings = {
            "d_mlp": config.intermediate_size,
            "act_fn": "silu",
            "gated_mlp": True,
            "normalization_type": "RMS",
            "final_rms": True,
            "eps": config.rms_norm_eps,
            "n_key_value_heads": config.num_key_value_heads,
            "positional_embedding_type": "rotary",
            "rotary_dim": d_head,
            "rotary_base": config.rope_parameters["rope_theta"],
        }
    if window := getattr(config, "sliding_window", None):
        settings |= {"use_local_attn": True, "window_size": window, "attn_types": ["local"] * config.num_hidden_layers}
    cfg = HookedTransformerConfig(
        n_layers=config.num_hidden_layers,
        d_model=config.hidden_size,
        n_heads=config.num_attention_heads,
        d_head=d_head,
        n_ctx=min(config.max_position_embeddings, 2048),
        d_vocab=config.vocab_size,
        device="cpu",
        init_weights=False,
        **settings | changes,
    )
    model = HookedTransformer(cfg, AutoTokenizer.from_pretrained(folder))
    weights = getattr(weight_conversions, f"convert_{config.model_type}_weights")(hf, cfg)
    model.load_state_dict(model.fill_missing_keys(weights), strict=False)
    return model
