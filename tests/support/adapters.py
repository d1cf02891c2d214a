"""Adapters that peft itself writes, and the logits that peft gives with them."""

import warnings

import torch
from peft import LoraConfig, get_peft_model

from tests.support.checkpoints import edit_json, pretrained

PROMPTS = [[3, 7, 11, 500, 20, 9, 100], [511, 4]]
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def write_adapter(base, folder, *, vocabulary=None, saving=None, seed=0, **settings):
    """Save an adapter whose every trainable value is moved at random, and return peft's model of it."""
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        model = pretrained(base)
        if vocabulary:
            model.resize_token_embeddings(vocabulary, mean_resizing=False)
        defaults = {"r": 4, "lora_alpha": 6, "target_modules": ATTENTION, "task_type": "CAUSAL_LM"}
        model = get_peft_model(model, LoraConfig(**defaults | settings)).eval()
        with torch.no_grad():
            for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
                parameter += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(folder, **saving or {})
    return model


def logits(model, prompts=PROMPTS):
    """Return the next token's logits after each prompt. The adapter is not merged for it."""
    with torch.no_grad():
        return torch.cat([model(torch.tensor([prompt])).logits[:, -1] for prompt in prompts]).numpy()


def edit_adapter_config(folder, **fields):
    edit_json(folder / "adapter_config.json", **fields)
    return folder
