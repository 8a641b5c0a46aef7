"""Choosing the next token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from retro.config.settings import Settings

_FIRST_GUESS = 256  # of the tokens that reach top_p, as sorting them all is slow


@dataclass(frozen=True, kw_only=True)
class SamplingParams(Settings):
    """The penalties apply first, then `temperature`, `top_k` and `top_p`."""

    max_new_tokens: int = 64
    temperature: float = 1.0  # 0 always takes the likeliest token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    repetition_penalty: float = 1.0  # divides the logits of tokens in the prompt or output
    presence_penalty: float = 0.0  # is taken from the logits of tokens in the output
    frequency_penalty: float = 0.0  # the same, for each time that they occur
    stop: tuple[str, ...] = ()  # the text ends before the first of these
    stop_ids: tuple[int, ...] = ()  # tokens that end the output, as end-of-text does
    ignore_eos: bool = False
    seed: int | None = None  # None draws one from PyTorch's global generator
    logprobs: int | None = None  # report each new token's, and those of so many likeliest
    prompt_logprobs: int | None = None  # the same for the prompt's tokens

    def __post_init__(self) -> None:
        stop: object = self.stop
        if stop is None or isinstance(stop, str):
            object.__setattr__(self, "stop", () if stop is None else (stop,))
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

    def generator(self) -> torch.Generator | None:
        return None if self.seed is None else torch.Generator().manual_seed(self.seed)


@dataclass(frozen=True)
class Logprob:
    """By the model's own distribution, before any penalty or temperature."""

    token_id: int
    logprob: float | None  # None where nothing precedes a prompt's token
    top: dict[int, float]  # the likeliest tokens at its place, best first


def penalised(
    logits: Tensor, params: SamplingParams, tokens: Sequence[int], prompt_length: int
) -> Tensor:
    """`logits` [vocabulary] after `tokens`, of which the first are the prompt's."""

    def counts(ids: Sequence[int]) -> Tensor:
        found = torch.tensor(ids, dtype=torch.long, device=logits.device)
        return found[(found >= 0) & (found < len(logits))].bincount(minlength=len(logits))

    if (factor := params.repetition_penalty) != 1:
        logits = logits.float()
        lowered = torch.where(logits > 0, logits / factor, logits * factor)
        logits = torch.where(counts(tokens) > 0, lowered, logits)
    if params.presence_penalty or params.frequency_penalty:
        said = counts(tokens[prompt_length:])
        logits = logits - params.frequency_penalty * said - params.presence_penalty * (said > 0)
    return logits


def sample(logits: Tensor, params: SamplingParams, generator: torch.Generator | None) -> int:
    """Draw a token from `logits` [vocabulary].

    Every token gets noise of its own, so the rounding that differs between batches changes a draw
    only in a near tie. A single number held against cumulative sums would be far more sensitive.
    """
    if params.temperature == 0:
        # NumPy's is vectorised, and many times faster.
        is_plain = logits.is_cpu and logits.dtype == torch.float32
        return int((logits.numpy(force=True) if is_plain else logits).argmax())
    temperature = max(params.temperature, 1e-30)  # a GPU multiplies by its inverse
    probabilities = ((logits.double() - logits.max()) / temperature).softmax(-1)
    if 0 < params.top_k < len(logits):
        probabilities *= probabilities >= probabilities.topk(params.top_k).values[-1]
    if params.top_p < 1:
        probabilities *= probabilities >= _least_in_nucleus(probabilities, params.top_p)
    return int(torch.multinomial(probabilities, 1, generator=generator))


def _least_in_nucleus(probabilities: Tensor, share: float) -> Tensor:
    wanted, count = share * probabilities.sum(), _FIRST_GUESS
    while True:
        likeliest = probabilities.topk(min(count, len(probabilities))).values
        short = int((likeliest.cumsum(0) < wanted).sum())
        if short < len(likeliest) or count >= len(probabilities):
            return likeliest[min(short, len(likeliest) - 1)]
        count *= 16


def logprobs(logits: Tensor, tokens: Sequence[int], top: int) -> list[Logprob]:
    """Of `tokens` [n], under `logits` [n, vocabulary]."""
    log_p, size = logits.float().log_softmax(-1), logits.shape[1]
    ids = torch.tensor(tokens, device=logits.device).clamp(0, size - 1)  # padding may lie outside
    own = log_p.gather(1, ids[:, None])[:, 0].tolist()
    values, likeliest = (x.tolist() for x in log_p.topk(min(top, size)))
    return [
        Logprob(token, value, dict(zip(*others, strict=True)))
        for token, value, *others in zip(tokens, own, likeliest, values, strict=True)
    ]
