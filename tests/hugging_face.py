"""Tiny transformers models with random weights, and a tokenizer for them."""

import torch

from tests.helpers import documents

VOCAB_SIZE = 331
_LLAMA = {"num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 40}
_GEMMA = _LLAMA | {"head_dim": 12, "query_pre_attn_scalar": 20, "sliding_window": 12}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
_SIZES = {
    "qwen3": _LLAMA | {"head_dim": 12},
    "smollm3": _LLAMA | {"no_rope_layer_interval": 2},
    "phi3": _LLAMA | {"sliding_window": 12},
    # Caps that are low enough to matter.
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 2},
    "gpt_neox": {"num_attention_heads": 3, "intermediate_size": 40},
    "gpt2": {"num_attention_heads": 3},
}


CHAT_TEMPLATE = (
    "{% for x in messages %}{% if not x.content %}{{ raise_exception('it is empty') }}{% endif %}"
    "<s>{{ x.role }}\n{{ x.content | trim }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def tiny_model(family="llama", **options):
    """Every weight, bias and norm has a visible effect."""
    import transformers  # which is slow, and which not every test process needs

    sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": 48, "num_hidden_layers": 3}
    sizes |= {"max_position_embeddings": 128, "bos_token_id": 0, "eos_token_id": 0}
    sizes["pad_token_id"] = None
    if family == "gemma3":  # a decoder beside a vision encoder
        text = sizes | _SIZES["gemma3_text"] | options
        options = {"text_config": text, "vision_config": _VISION, "mm_tokens_per_image": 4}
    else:
        options = sizes | _SIZES.get(family, _LLAMA) | options
    config = transformers.AutoConfig.for_model(family, **options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def save_tokenizer(folder, adds_bos=False, **special_tokens):
    """Its end-of-text token is id 0, and by default it has no pad token."""
    import tokenizers
    import transformers

    model = tokenizers.ByteLevelBPETokenizer()
    texts = [text for _, text in documents()]
    model.train_from_iterator(
        texts, VOCAB_SIZE, special_tokens=["</s>", "<s>"], show_progress=False
    )
    if adds_bos:
        template = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        model.post_processor = template
    backend = tokenizers.Tokenizer.from_str(model.to_str())
    special_tokens = {"eos_token": "</s>", "chat_template": CHAT_TEMPLATE, **special_tokens}
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special_tokens)
    wrapped.save_pretrained(folder)
    return wrapped


def save_with_tokenizer(folder, family="llama", **options):
    tiny_model(family, **options).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


@torch.no_grad()
def log_p(model, *inputs, **options):
    return model(*inputs, **options).logits.log_softmax(-1)
