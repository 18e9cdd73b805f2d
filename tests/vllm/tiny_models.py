"""Small models with random weights, and what transformers generates with a model on the CPU."""

import sys

import torch
import transformers

# transformers imports torch_npu if it finds it, and this process has no CANN.
sys.modules["torch_npu"] = None

VOCABULARY = 256
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 512,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
_CONFIGS = {"llama": transformers.LlamaConfig(**_SIZES), "qwen3-moe": transformers.Qwen3MoeConfig(**_SIZES, **_EXPERTS)}
# With these, no step of the tests' requests is a near-tie.
_SEEDS = {"llama": 18, "qwen3-moe": 20}


def save(name, folder):
    model = transformers.AutoModelForCausalLM.from_config(_CONFIGS[name], dtype=torch.float16)
    generator = torch.Generator().manual_seed(_SEEDS[name])
    for weight in model.state_dict().values():
        # With the usual small weights the logits are nearly flat, and attention hardly matters to them.
        weight.normal_(1 if weight.dim() == 1 else 0, 0.1, generator=generator)
    model.save_pretrained(folder)


def greedy(model, requests):
    """Return each request's tokens, and for each token how far its logit is ahead of the next best."""
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tokens, leads = [], []
    for prompt, count in requests:
        options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        # With no mask, transformers would take the prompt's ends of turns for padding.
        ids = torch.tensor([prompt])
        result = loaded.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)
        best = torch.cat(result.logits).topk(2).values
        tokens.append(result.sequences[0, len(prompt) :].tolist())
        leads.append((best[:, 0] - best[:, 1]).tolist())
    return tokens, leads
