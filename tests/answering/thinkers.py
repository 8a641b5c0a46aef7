"""Tiny chat models, with a template for each way of thinking or of taking turns."""

from retro import RetroModel
from tests.hugging_face import VOCAB_SIZE, save_tokenizer, tiny_model

_TURNS = "{% for x in messages %}<s>{{ x.role }}\n{{ x.content }}</s>\n{% endfor %}"
PLAIN = _TURNS + "<s>assistant\n{{ '' }}"
SWITCHED = PLAIN + "{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}"
OPENED = PLAIN + "{{ '<think>\n' }}"
DATED = "{{ strftime_now('%d %B %Y') }}" + SWITCHED
ALTERNATING = (
    "{% for x in messages %}{% if x.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('out of turn') }}{% endif %}<s>{{ x.content }}<over>{% endfor %}<s>"
)


def save_thinker(folder, template=SWITCHED, tags="added"):
    """Its tags are "added" tokens, "special" ones, or "spelt" in several tokens."""
    tokenizer = save_tokenizer(folder, chat_template=template)
    tokenizer.add_tokens(["<over>"], special_tokens=True)
    if tags != "spelt":
        tokenizer.add_tokens(["<think>", "</think>"], special_tokens=tags == "special")
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": VOCAB_SIZE + 3, "num_hidden_layers": 1, "max_position_embeddings": 2048}
    tiny_model(**sizes).save_pretrained(folder)
    return folder


def thinker(folder, template=SWITCHED, tags="added"):
    return RetroModel.from_pretrained(save_thinker(folder, template, tags))
