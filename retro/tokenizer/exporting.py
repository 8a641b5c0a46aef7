"""Saving a tokenizer as transformers reads one."""

import json
from pathlib import Path
from typing import Any

import sentencepiece

from retro.errors import import_extra
from retro.storage import write_json
from retro.tokenizer.base import SPACE_MARK, Tokenizer
from retro.tokenizer.huggingface import HuggingFaceTokenizer
from retro.tokenizer.sentencepiece import SentencePieceTokenizer

# It has what other SentencePiece models treat otherwise than ours: spaces, and what they normalise.
_PROBE = "The  ferry leaves at noon.\n\tIs it 2048 m to the \ufb01ne café (東京)? "


def save_for_transformers(tokenizer: Tokenizer | None, folder: Path) -> bool:
    """Write `tokenizer` into `folder`, with any chat template. Return whether that was possible.

    It is for Hugging Face's own, and for the SentencePiece models that `retro prepare` trains.
    """
    ids: dict[str, int] = {}
    if isinstance(tokenizer, HuggingFaceTokenizer):
        model = tokenizer.new_prompt_model()
        if tokenizer.bos_id is not None:
            ids["bos_token"] = tokenizer.bos_id
    elif isinstance(tokenizer, SentencePieceTokenizer):
        model = _byte_pair_model(tokenizer)
        if model.encode(_PROBE).ids != tokenizer.encode(_PROBE):
            return False
    else:
        return False
    ids |= {"eos_token": tokenizer.eos_id, "pad_token": tokenizer.pad_id}
    options = {name: model.id_to_token(token) for name, token in ids.items() if token >= 0}
    wrapper = import_extra("transformers", "hf").PreTrainedTokenizerFast
    wrapper(tokenizer_object=model, **(tokenizer.chat or {}) | options).save_pretrained(folder)
    # Every release knows the class by this name, which is not the one that it saves.
    path = folder / "tokenizer_config.json"
    write_json(path, json.loads(path.read_bytes()) | {"tokenizer_class": "PreTrainedTokenizerFast"})
    return True


def _byte_pair_model(tokenizer: SentencePieceTokenizer) -> Any:
    """Rebuild a lossless SentencePiece BPE model as a `tokenizers.Tokenizer`."""
    library = import_extra("tokenizers", "hf")
    pieces = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.serialized)
    ids = {pieces.id_to_piece(token): token for token in range(tokenizer.vocab_size)}
    # SentencePiece joins the pair that makes the piece with the highest score.
    by_score = sorted(ids, key=lambda piece: -pieces.get_score(ids[piece]))
    halves = ((piece[:cut], piece[cut:]) for piece in by_score for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    model = library.Tokenizer(library.models.BPE(ids, merges, byte_fallback=True))
    model.normalizer = library.normalizers.Replace(" ", SPACE_MARK)
    decoders = library.decoders
    model.decoder = decoders.Sequence(
        [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return model
