"""Choosing the next tokens of a whole batch, on the device.

A draw's noise depends only on its request's seed and its position. So it is the same in any batch,
after a preemption, and whether or not the tokens before it were drafted.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from retro.config.settings import Settings
from retro.ops.backends import backend_for
from retro.ops.paged import on
from retro.store.arrays import Array

_NO_PENALTIES = 1.0, 0.0, 0.0
_NO_LOGPROBS = -1
_MAX_TOP_K = 2**24  # more than any vocabulary, and exact in fp32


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


class Draws(NamedTuple):
    """The n tokens to draw. Each array is [n]."""

    rows: Array  # of their logits
    batch_slots: Array  # of their requests
    positions: Array  # of the tokens that they follow


class Sampler:
    """The options of the running requests, by batch slot, and the drawing of their tokens."""

    def __init__(self, max_batch_size: int) -> None:
        self._options = np.zeros((max_batch_size, 3), np.float32)  # as `Backend.sample` takes them
        self._seeds = np.zeros(max_batch_size, np.uint64)
        self._penalties = np.zeros((max_batch_size, 3), np.float32)
        self._is_penalized = np.zeros(max_batch_size, np.bool_)
        self._prompt_lengths = np.zeros(max_batch_size, np.int64)
        self._num_logprobs = np.full(max_batch_size, _NO_LOGPROBS)

    def admit(self, batch_slot: int, params: SamplingParams, seed: int, prompt_length: int) -> None:
        """Give a batch slot to a new request."""
        temperature = params.temperature and min(max(params.temperature, 1e-30), 1e30)
        self._options[batch_slot] = temperature, min(params.top_k, _MAX_TOP_K), params.top_p
        self._seeds[batch_slot] = _scrambled(np.array([seed], np.uint64))[0]
        penalties = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
        self._penalties[batch_slot] = penalties
        self._is_penalized[batch_slot] = penalties != _NO_PENALTIES
        self._prompt_lengths[batch_slot] = prompt_length
        wanted = _NO_LOGPROBS if params.logprobs is None else params.logprobs
        self._num_logprobs[batch_slot] = min(wanted, _MAX_TOP_K)

    def sample(
        self, logits: Tensor, draws: Draws, texts: Tensor
    ) -> tuple[list[int], dict[int, Logprob]]:
        """Draw tokens from `logits` [rows, vocabulary], with one transfer to the host.

        `texts` [batch slots, length] has the requests' tokens, for the penalties. Returns the
        tokens, and by their index the log-probabilities of those that ask for any.
        """
        rows, batch_slots, positions = draws
        options, keys = np.zeros((len(logits), 3), np.float32), np.zeros(len(logits), np.uint64)
        options[rows] = self._options[batch_slots]
        if options[:, 0].any():
            keys[rows] = _scrambled(self._seeds[batch_slots] + positions.astype(np.uint64))
        scores, device = logits, logits.device
        if (is_penalized := self._is_penalized[batch_slots]).any():
            scores = self._penalized(logits, Draws(*(x[is_penalized] for x in draws)), texts)
        tokens = backend_for(scores).sample(
            scores, on(device, options), on(device, keys.view(np.int64))
        )

        num_logprobs = self._num_logprobs[batch_slots]
        scored = np.flatnonzero(num_logprobs != _NO_LOGPROBS)
        if not len(scored):
            return tokens.cpu().numpy()[rows].tolist(), {}
        chosen = on(device, rows[scored])
        table = _score_table(logits[chosen], tokens[chosen], int(num_logprobs.max()))
        on_host = torch.cat([tokens.double(), table.flatten()]).cpu().numpy()
        drawn = on_host[rows].astype(np.int64).tolist()
        table_rows = on_host[len(tokens) :].reshape(table.shape)
        return drawn, {
            n: _as_logprob(drawn[n], row, num_logprobs[n])
            for n, row in zip(scored.tolist(), table_rows, strict=True)
        }

    def _penalized(self, logits: Tensor, draws: Draws, texts: Tensor) -> Tensor:
        """Return a copy of `logits` in fp32, with the penalties of `draws`."""
        device, slots, length = logits.device, draws.batch_slots, int(draws.positions.max()) + 1
        rows, batch_slots, positions, prompt_lengths = on(
            device, np.stack([*draws, self._prompt_lengths[slots]])
        )
        columns = torch.arange(length, device=device)
        is_seen = columns <= positions[:, None]
        penalized = apply_penalties(
            logits[rows].float(),
            on(device, self._penalties[slots]),
            texts[batch_slots, :length].where(is_seen, -1),
            columns >= prompt_lengths[:, None],
        )
        return logits.float().index_copy(0, rows, penalized)


def apply_penalties(logits: Tensor, penalties: Tensor, texts: Tensor, is_output: Tensor) -> Tensor:
    """Return `logits` [n, vocabulary] with the penalties for the tokens of `texts` [n, length].

    `penalties` [n, 3] are for repetition, presence and frequency. The last two count only the
    tokens where `is_output` [n, length]. Ids outside the vocabulary are padding.
    """
    repetition, presence, frequency = penalties[..., None].unbind(1)
    is_token = (texts >= 0) & (texts < logits.shape[1])

    def count(is_counted: Tensor) -> Tensor:
        return torch.zeros_like(logits).scatter_add_(1, texts * is_token, is_counted.to(logits))

    lowered = torch.where(logits > 0, logits / repetition, logits * repetition)
    logits, output_counts = lowered.where(count(is_token) > 0, logits), count(is_token & is_output)
    return logits - frequency * output_counts - presence * (output_counts > 0)


def score_tokens(logits: Tensor, tokens: Sequence[int], num_top: int) -> list[Logprob]:
    """Score `tokens` [n] under `logits` [n, vocabulary], each with the `num_top` likeliest."""
    table = _score_table(logits, on(logits.device, np.array(tokens)), num_top).cpu().numpy()
    return [_as_logprob(token, row, num_top) for token, row in zip(tokens, table, strict=True)]


def _score_table(logits: Tensor, tokens: Tensor, num_top: int) -> Tensor:
    """Return pairs of an id and its log-probability [n, 1 + top, 2]: `tokens`, then the best."""
    log_p, vocab_size = logits.float().log_softmax(-1), logits.shape[1]
    own = tokens.clamp(0, vocab_size - 1)  # padding may lie outside the vocabulary
    ids = torch.cat([own[:, None], log_p.topk(min(num_top, vocab_size)).indices], dim=1)
    return torch.stack([ids.double(), log_p.gather(1, ids).double()], dim=-1)


def _as_logprob(token: int, row: Array, num_top: int) -> Logprob:
    (_, logprob), *top = row[: 1 + num_top].tolist()
    return Logprob(token, logprob, {int(other): score for other, score in top})


def _scrambled(x: Array) -> Array:
    """Hash uint64 values, as SplitMix64 does."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
