"""The paper's method on plain `transformers` and NumPy, one prompt at a time. It shares no code with the package."""

import numpy as np
import torch


def value_projections(hf):
    """For each layer: the module that makes values, and which of its outputs they are."""
    config = hf.config
    if config.model_type == "gpt2":
        return [(block.attn.c_attn, np.arange(2 * config.n_embd, 3 * config.n_embd)) for block in hf.transformer.h]
    if config.model_type in ("gpt_neox", "bloom"):
        outputs = np.arange(3 * config.hidden_size).reshape(config.num_attention_heads, 3, -1)[:, 2].ravel()
        if config.model_type == "bloom":
            return [(block.self_attention.query_key_value, outputs) for block in hf.transformer.h]
        return [(block.attention.query_key_value, outputs) for block in hf.gpt_neox.layers]
    if config.model_type == "phi3":
        width = config.num_key_value_heads * config.hidden_size // config.num_attention_heads
        return [(block.self_attn.qkv_proj, np.arange(-width, 0)) for block in hf.model.layers]
    return [(block.self_attn.v_proj, slice(None)) for block in hf.model.layers if hasattr(block, "self_attn")]


def value_matrices(hf):
    """[layer][d_value, d_model]"""
    return [
        (module.weight if isinstance(module, torch.nn.Linear) else module.weight.T).detach().double().numpy()[outputs]
        for module, outputs in value_projections(hf)
    ]


def values(hf, tokens):
    """[layer, d_value], at the last token."""
    seen = []
    handles = [
        module.register_forward_hook(lambda _, __, out, at=outputs: seen.append(out[0, -1].double().numpy()[at]))
        for module, outputs in value_projections(hf)
    ]
    with torch.no_grad():
        hf.base_model(torch.tensor([tokens]))
    for handle in handles:
        handle.remove()
    return np.array(seen)


def bases(matrices, part=slice(None)):
    """[layer][d_value, component]: each left singular vector times its singular value."""
    return [u * s for u, s, _ in (np.linalg.svd(matrix[part], full_matrices=False) for matrix in matrices)]


def cosine(a, b):
    return float(a @ b / np.linalg.norm(a) / np.linalg.norm(b))


def top(path, k):
    return np.where(np.abs(path) >= np.sort(np.abs(path))[-min(k, len(path))], path, 0)


def paper_scores(a, b, scaled_bases, k=10):
    return [cosine(top(x @ basis, k), top(y @ basis, k)) for x, y, basis in zip(a, b, scaled_bases, strict=True)]


def raw_scores(a, b):
    return [cosine(x, y) for x, y in zip(a, b, strict=True)]


def first_below(scores, tau):
    return next((layer for layer, score in enumerate(scores) if score < tau), None)
