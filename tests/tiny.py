"""Tiny random models with a byte-level tokenizer, as `transformers` folders and as `HookedTransformer`s."""

from importlib.metadata import version

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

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

HEADS = GROUPED | {"head_dim": 12}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
DELTA_NET = {  # with attention in layers 1 and 3
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 24, "mamba_d_state": 8, "mamba_chunk_size": 16}
QWEN_HYBRID = GROUPED | DELTA_NET | {"head_dim": 16}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 12}
DEEPSEEK = LATENT | {"num_key_value_heads": 4, "intermediate_size": 64, "first_k_dense_replace": 4}
GEMMA4 = GROUPED | {
    "head_dim": 16,
    "global_head_dim": 16,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size_per_layer_input": 264,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 2.0,
}
LLAMA4 = HEADS | LOCAL_EXPERTS | {"intermediate_size_mlp": 64}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = {  # the tower of a multimodal model
    "gemma3": TOWER | {"image_size": 224, "patch_size": 14},
    "llama4": TOWER | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16),
    "qwen3_5": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48},
    "mistral3": TOWER,
}
FAMILIES = {  # in wide use, and read exactly
    "granite": ("granite", GROUPED | {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}),
    "gptj": ("gptj", {"rotary_dim": 8}),
    "gpt-neo": ("gpt_neo", {"attention_types": [[["global", "local"], 2]], "window_size": 8}),
    "gemma4": ("gemma4_text", GEMMA4),
    "gemma3-multimodal": ("gemma3", ARCHITECTURES["gemma3"][1]),
    "llama4-multimodal": ("llama4", LLAMA4),
    "qwen3.5-multimodal": ("qwen3_5", QWEN_HYBRID),
    "mistral3-multimodal": ("mistral3", HEADS),
    "qwen3-moe": ("qwen3_moe", HEADS | EXPERTS),
    "qwen3-next": ("qwen3_next", QWEN_HYBRID | EXPERTS | {"shared_expert_intermediate_size": 16}),
    "qwen3.5": ("qwen3_5_text", QWEN_HYBRID),
    "olmo": ("olmo", GROUPED),
    "olmo2": ("olmo2", GROUPED),
    "olmo3": ("olmo3", GROUPED | {"sliding_window": 8}),
    "olmoe": ("olmoe", GROUPED | {"num_experts": 4, "num_experts_per_tok": 2}),
    "gpt-oss": ("gpt_oss", HEADS | LOCAL_EXPERTS | {"sliding_window": 8}),
    "llama4": ("llama4_text", LLAMA4),
    "mixtral": ("mixtral", GROUPED | LOCAL_EXPERTS),
    "phi": ("phi", GROUPED),
    "phimoe": ("phimoe", GROUPED | LOCAL_EXPERTS),
    "smollm3": ("smollm3", GROUPED),
    "opt": ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 48}),
    "opt-350m": ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 24, "do_layer_norm_before": False}),
    "falcon": ("falcon", {}),
    "falcon-40b": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon-h1": (
        "falcon_h1",
        HEADS
        | {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}
        | {"lm_head_multiplier": 0.5, "attention_in_multiplier": 0.7, "attention_out_multiplier": 1.3},
    ),
}
RARER = {  # read exactly too, and tested only in the full sweep
    "apertus": ("apertus", GROUPED),
    "bamba": ("bamba", GROUPED | MAMBA | {"attn_layer_indices": [1, 3]}),
    "codegen": ("codegen", {"rotary_dim": 8}),
    "cohere": ("cohere", GROUPED),
    "cohere2": ("cohere2", GROUPED | {"sliding_window": 8}),
    "ernie4.5": ("ernie4_5", HEADS),
    "exaone4": ("exaone4", GROUPED | {"sliding_window": 8}),
    "glm4": ("glm4", HEADS),
    "glm4-moe": ("glm4_moe", HEADS | EXPERTS | {"n_routed_experts": 4}),
    "granite-moe": ("granitemoe", FAMILIES["granite"][1] | LOCAL_EXPERTS),
    "granite4": (
        "granitemoehybrid",
        FAMILIES["granite"][1]
        | LOCAL_EXPERTS
        | MAMBA
        | {"layer_types": ["mamba", "attention"] * 2, "shared_intermediate_size": 16},
    ),
    "minimax-m2": ("minimax_m2", HEADS | LOCAL_EXPERTS),
    "ministral3": ("ministral3", HEADS),
    "mpt": ("mpt", {"max_seq_len": 256}),
    "nemotron": ("nemotron", GROUPED),
    "qwen2-moe": ("qwen2_moe", GROUPED | EXPERTS | {"shared_expert_intermediate_size": 16}),
    "qwen3.5-moe": ("qwen3_5_moe_text", FAMILIES["qwen3-next"][1]),
    "seed-oss": ("seed_oss", HEADS),
    "stablelm": ("stablelm", GROUPED | {"partial_rotary_factor": 0.5}),
    "starcoder": ("gpt_bigcode", {}),
    "starcoder2": ("starcoder2", GROUPED),
    "xglm": ("xglm", {"ffn_dim": 64}),
}
NEED_VERSION_4 = ("qwen3-next", "qwen3.5", "qwen3.5-moe", "qwen3.5-multimodal", "falcon-40b", "cohere", "cohere2")
READABLE = [name for name in FAMILIES if not (HAS_HOOKED and name in NEED_VERSION_4)]
REFUSED = {
    "deepseek-v2": ("deepseek_v2", DEEPSEEK),
    "deepseek-v3": ("deepseek_v3", DEEPSEEK),
    "gemma4-shared": ("gemma4_text", GEMMA4 | {"num_kv_shared_layers": 2}),
    "gemma4-keys-as-values": ("gemma4_text", GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 2}),
    "gemma4-wide-heads": ("gemma4_text", GEMMA4 | {"global_head_dim": 32}),
    "falcon-rw": ("falcon", {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True}),
    "mamba": ("mamba", {}),
    "nemotron-h": ("nemotron_h", {}),
    "recurrent-gemma": ("recurrent_gemma", {}),
}


def tokenizer(bos="<s>"):
    vocabulary = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "<s>{% for m in messages %}[{{ m.content }}]{% endfor %}{% if add_generation_prompt %}>{% endif %}"
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token=bos, eos_token="</s>", chat_template=template)


def config(name, width=48):
    model_type, settings = (ARCHITECTURES | HYBRIDS | FAMILIES | RARER | REFUSED)[name]
    common = {"vocab_size": 264, "hidden_size": width, "num_hidden_layers": 4, "num_attention_heads": 4}
    special = {"max_position_embeddings": 256, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    if model_type in VISION:
        return AutoConfig.for_model(
            model_type, text_config=common | special | settings, vision_config={**VISION[model_type]}
        )
    return AutoConfig.for_model(model_type, **common | special | settings)


def model_class(config):
    return AutoModelForImageTextToText if config.model_type in VISION else AutoModelForCausalLM


def save_model(name, folder, width=48):
    """Write the model to `folder`. Biases and norms are random too, so that leaving one out shows."""
    torch.manual_seed(0)
    settings = config(name, width)
    hf = model_class(settings).from_config(settings)
    with torch.no_grad():
        for parameter in hf.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    hf.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def plain_model(name):
    maker = model_class(AutoConfig.from_pretrained(name))
    return maker.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")


def state_of(hf):
    """What must stay the same in a `transformers` or peft model that the user lends."""
    modules = [(name, type(each), each.training, "forward" in vars(each)) for name, each in hf.named_modules()]
    weights = [(w.detach().numpy().tobytes(), w.dtype, w.stride(), w.requires_grad) for w in hf.parameters()]
    return modules, weights, hf.config.to_dict(), hf.config._attn_implementation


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
