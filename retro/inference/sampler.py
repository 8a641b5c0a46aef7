"""Choosing the next token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from retro.config.settings import Settings

_FIRST_SORTED_TOKENS = 256  # for top_p, as sorting the whole vocabulary is slow


@dataclass(frozen=True, kw_only=True)
class SamplingParams(Settings):
    """How to sample, and when to stop.

    The penalties apply first, then `temperature`, `top_k` and `top_p`.
    """

    max_new_tokens: int = 64
    temperature: float = 1.0  # 0 always takes the likeliest token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    repetition_penalty: float = 1.0  # divides the logits of tokens in the prompt or output
    presence_penalty: float = 0.0  # is subtracted from the logits of tokens in the output
    frequency_penalty: float = 0.0  # the same, for each time that they occur
    stop: tuple[str, ...] = ()  # the text ends before the first of these
    stop_ids: tuple[int, ...] = ()  # tokens that end the output, as end-of-text does
    ignore_eos: bool = False
    seed: int | None = None  # None draws one from PyTorch's global generator
    logprobs: int | None = None  # score each new token, and this many likeliest alternatives
    prompt_logprobs: int | None = None  # the same for the prompt's tokens

    def __post_init__(self) -> None:
        stop: object = self.stop
        if stop is None:
            object.__setattr__(self, "stop", ())
        elif isinstance(stop, str):
            object.__setattr__(self, "stop", (stop,))
        super().__post_init__()
        self._check_at_least(0, "max_new_tokens", "temperature", "top_k")
        self._check_at_least(0, "logprobs", "prompt_logprobs")
        self._check("top_p", 0 <= self.top_p <= 1, "from 0 to 1")
        self._check(
            "repetition_penalty", 0.01 <= self.repetition_penalty <= 100, "from 0.01 to 100"
        )
        for name in ("presence_penalty", "frequency_penalty"):
            self._check(name, abs(getattr(self, name)) <= 100, "from -100 to 100")
        self._check("stop", all(self.stop), "free of empty strings")
        self._check("seed", 0 <= (self.seed or 0) < 2**63, "from 0 to 2**63 - 1")


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model, before any penalty or temperature."""

    token_id: int
    logprob: float | None  # None for a prompt token that has no token before it
    top: dict[int, float]  # the likeliest tokens at its position, best first


def apply_penalties(
    logits: Tensor, params: SamplingParams, tokens: Sequence[int], prompt_length: int
) -> Tensor:
    """Return `logits` [vocabulary] with the penalties for `tokens`, the prompt and the output."""

    def count_tokens(ids: Sequence[int]) -> Tensor:
        seen = torch.tensor(ids, dtype=torch.long, device=logits.device)
        in_vocabulary = (seen >= 0) & (seen < len(logits))  # padding may lie outside
        return seen[in_vocabulary].bincount(minlength=len(logits))

    if params.repetition_penalty != 1:
        logits, factor = logits.float(), params.repetition_penalty
        lowered = torch.where(logits > 0, logits / factor, logits * factor)
        logits = torch.where(count_tokens(tokens) > 0, lowered, logits)
    if params.presence_penalty or params.frequency_penalty:
        output_counts = count_tokens(tokens[prompt_length:])
        logits = logits - params.frequency_penalty * output_counts
        logits = logits - params.presence_penalty * (output_counts > 0)
    return logits


def sample(logits: Tensor, params: SamplingParams, generator: torch.Generator | None) -> int:
    """Draw a token from `logits` [vocabulary].

    `torch.multinomial` gives every token noise of its own, so rounding that differs between batches
    changes a draw only in a near tie. Inverting the cumulative sum would be far more sensitive.
    """
    if params.temperature == 0:
        if logits.is_cpu and logits.dtype == torch.float32:
            return int(logits.numpy(force=True).argmax())  # vectorised, and many times faster
        return int(logits.argmax())
    temperature = max(params.temperature, 1e-30)  # a GPU multiplies by its inverse
    probabilities = ((logits.double() - logits.max()) / temperature).softmax(-1)
    if 0 < params.top_k < len(logits):
        probabilities *= probabilities >= probabilities.topk(params.top_k).values[-1]
    if params.top_p < 1:
        probabilities *= probabilities >= _top_p_threshold(probabilities, params.top_p)
    return int(torch.multinomial(probabilities, 1, generator=generator))


def _top_p_threshold(probabilities: Tensor, top_p: float) -> Tensor:
    """Return the lowest probability among the fewest tokens that make up the share `top_p`."""
    wanted_mass, num_sorted = top_p * probabilities.sum(), _FIRST_SORTED_TOKENS
    while True:
        likeliest = probabilities.topk(min(num_sorted, len(probabilities))).values
        last = int((likeliest.cumsum(0) < wanted_mass).sum())
        if last < len(likeliest) or num_sorted >= len(probabilities):
            return likeliest[min(last, len(likeliest) - 1)]
        num_sorted *= 16


def compute_logprobs(logits: Tensor, tokens: Sequence[int], num_top: int) -> list[Logprob]:
    """Score `tokens` [n] under `logits` [n, vocabulary], each with the `num_top` likeliest."""
    log_p, vocab_size = logits.float().log_softmax(-1), logits.shape[1]
    # Padding may lie outside the vocabulary.
    ids = torch.tensor(tokens, device=logits.device).clamp(0, vocab_size - 1)
    scores = log_p.gather(1, ids[:, None])[:, 0].tolist()
    top = log_p.topk(min(num_top, vocab_size))
    rows = zip(tokens, scores, top.indices.tolist(), top.values.tolist(), strict=True)
    return [
        Logprob(token, score, dict(zip(top_ids, top_scores, strict=True)))
        for token, score, top_ids, top_scores in rows
    ]
