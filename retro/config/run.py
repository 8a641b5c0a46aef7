"""The settings of a training run, and which of them may change when it resumes or continues."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from retro.config.blend import BlendEntry, checked_blend
from retro.config.model import RetroConfig
from retro.config.parallel import ParallelConfig
from retro.config.settings import Settings
from retro.errors import require, require_known

# These may change on resuming, as they affect a step's result only by rounding and dropout masks.
_FREE_ON_RESUME = {
    *("model.activation_checkpointing", "optimizer.apex"),
    *("model.context_length", "model.original_dtype"),
    *("model.original_family", "model.original_name"),
    *("data.micro_batch_size", "data.num_workers"),
}
# A run knows a blend by its text and its shares, and so the paths in it may change.
_COMPARED_BY_CONTENT = {"data.blend"}
# These may differ from those of the model that training starts from.
_FREE_ON_INIT = {
    *("dropout", "attention_dropout", "activation_checkpointing"),
    *("num_neighbors", "eos_separates_documents", "sequence_length", "joint_gradient"),
    "lora_rank",
}
# These may differ too, if training adds retrieval to that model.
_FREE_ON_RETROFIT = {
    *("cross_attention", "cross_attention_layers", "cross_attention_gate"),
    *("suffix_head", "align_continuation", "init_std"),
    *("match_attention", "match_bias", "shifted_keys", "copy_init", "copy_head", "neighbor_ranks"),
    *(name for name in vars(RetroConfig()) if name.startswith("encoder_")),
}
# A plain model's preset may have set these, to no effect. A retrofit starts from these values.
_UNUSED_BY_A_BASE = {
    "cross_attention": None,
    "match_attention": False,
    "match_bias": False,
    "shifted_keys": False,
    "cross_attention_bias_everywhere": False,
}
_RETROFIT_SEQUENCE_LENGTH = 512
UNFROZEN_BASE_LR = 3e-5  # a rate that does a pretrained model no harm
# Low-rank updates learn best at about this many times the rate of whole weights.
_LORA_LR_RATIO = 10

Compile = bool | Literal["auto"]


@dataclass(frozen=True, kw_only=True)
class DataConfig(Settings):
    """The keys `data.*`, which say how text is cut into batches."""

    prefix = "data."

    sequence_length: int = 256
    # An upper limit. None means a rank's whole share of the batch, or 1 in a pipeline.
    micro_batch_size: int | None = None
    global_batch_size: int = 8
    neighbor_dropout: float = 0.0  # the share of chunks that are given random neighbours
    num_workers: int | None = None  # threads that make batches ahead. None: some on a GPU, else 0
    # Corpora to train on in place of the training split, each as {"data": ..., "weight": ...}.
    blend: tuple[BlendEntry, ...] | None = None

    def __post_init__(self) -> None:
        if self.blend is not None:
            object.__setattr__(self, "blend", checked_blend(self.blend))
        super().__post_init__()
        self._check_at_least(1, "sequence_length", "micro_batch_size", "global_batch_size")
        self._check_at_least(0, "num_workers")
        self._check_fraction("neighbor_dropout")

    def to_dict(self) -> dict[str, Any]:
        blend = [entry.to_dict() for entry in self.blend] if self.blend else None
        return super().to_dict() | {"blend": blend}

    def micro_batches(self, data_ranks: int, stages: int = 1) -> tuple[int, int]:
        """Return the size of a micro-batch, and how many of them each rank takes in a step."""
        share, rest = divmod(self.global_batch_size, data_ranks)
        self._check(
            "global_batch_size", not rest, f"a multiple of the data-parallel ranks ({data_ranks})"
        )
        default = share if stages == 1 else 1
        most = min(share, self.micro_batch_size or default)
        size = next(size for size in range(most, 0, -1) if share % size == 0)
        return size, share // size

    def check_chunk_size(self, chunk_size: int) -> None:
        """Refuse sequences that are not made of whole chunks."""
        self._check(
            "sequence_length",
            self.sequence_length % chunk_size == 0,
            f"a multiple of the database's chunk size, {chunk_size}",
        )


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig(Settings):
    """The keys `checkpoint.*`, which say how often a run saves and how many it keeps."""

    prefix = "checkpoint."

    every_n_steps: int = 500
    keep: int = 2
    background: bool = True  # whether training goes on while a copy of its state is written

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_at_least(1, "every_n_steps", "keep")


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Settings):
    """The keys `optimizer.*`: AdamW, with a linear warm-up and a decay until the last step."""

    prefix = "optimizer."

    lr: float = 3e-3
    base_lr: float | None = None  # for the weights that do not serve retrieval, if not `lr`
    beta1: float = 0.9
    beta2: float = 0.95
    weight_decay: float = 0.1
    warmup_steps: int = 50
    decay: Literal["linear", "cosine", "constant"] = "linear"
    final_lr_ratio: float = 0.02
    apex: bool = False  # NVIDIA Apex's `FusedAdam` takes the steps

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_at_least(0, "lr", "base_lr", "weight_decay", "warmup_steps")
        self._check_fraction("beta1", "beta2", "final_lr_ratio")

    @property
    def lora_lr(self) -> float:
        """The rate of low-rank updates, which follows the one that the base would have."""
        if self.base_lr is None:
            return _LORA_LR_RATIO * self.lr
        return _LORA_LR_RATIO * (self.base_lr or UNFROZEN_BASE_LR)

    def freezes_base(self, model: RetroConfig) -> bool:
        """Return whether only retrieval's weights and any low-rank updates are trained."""
        return self.base_lr == 0 or model.lora_rank > 0

    def check_layout(self, layout: ParallelConfig) -> None:
        """Refuse Apex for sharded weights, as its kernel cannot read a `DTensor`."""
        is_sound = not (self.apex and layout.shard_weights)
        self._check("apex", is_sound, "false under parallel.shard_weights")

    def check_model(self, model: RetroConfig) -> None:
        """Refuse a `base_lr` for a model that has nothing but a base."""
        is_sound = model.retrieves or model.lora_rank or self.base_lr is None
        self._check("base_lr", is_sound, "null for a model without retrieval, which is all base")

    def lr_factor(self, step: int, total_steps: int) -> float:
        """Return the share of `lr` that the 0-based `step` uses."""
        done = (step - self.warmup_steps) / max(1, total_steps - 1 - self.warmup_steps)
        return self.lr_factor_at(step, done)

    def lr_factor_at(self, step: int, done: float) -> float:
        """Return the share of `lr` at `step`, when the fraction `done` of the decay is over."""
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        done = min(1.0, done)
        left = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}
        return self.final_lr_ratio + (1 - self.final_lr_ratio) * left[self.decay]


def check_compile(value: object) -> None:
    """Refuse anything but true, false or "auto"."""
    is_known = isinstance(value, bool) or value == "auto"
    require(is_known, f"compile is {value!r}; it must be true or false, or auto")


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """All the settings of a run, checked against each other."""

    model: RetroConfig
    data: DataConfig
    optimizer: OptimizerConfig
    parallel: ParallelConfig
    checkpoint: CheckpointConfig
    trainer: Mapping[str, Any]  # Lightning's own arguments
    seed: int
    compile: Compile
    apex_norms: bool
    minutes: float | None = None  # of training, in place of a number of steps

    def __post_init__(self) -> None:
        is_seed = type(self.seed) is int and 0 <= self.seed < 2**63
        require(is_seed, f"seed is {self.seed!r}; it must be a whole number, at least 0")
        require(
            self.minutes is None
            or (type(self.minutes) in (int, float) and 0 < self.minutes < math.inf),
            f"minutes is {self.minutes!r}; it must be a number above 0, or null",
        )
        check_compile(self.compile)
        is_flag = isinstance(self.apex_norms, bool)
        require(is_flag, f"apex_norms is {self.apex_norms!r}; it must be true or false")
        self.data.check_chunk_size(self.model.chunk_size)
        self.optimizer.check_model(self.model)
        self.optimizer.check_layout(self.parallel)
        self.parallel.check_heads(self.model)
        self.parallel.check_model(self.model)
        has_masks_by_rank = self.model.attention_dropout and self.parallel.tensor > 1
        require(
            not (self.compile is True and has_masks_by_rank),
            "compile cannot give each rank of parallel.tensor its own model.attention_dropout "
            "masks; set compile=false or model.attention_dropout=0",
        )

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], database: Mapping[str, int]) -> "RunConfig":
        """Build a run's settings. `database` has the model's fields that the database decides."""
        values = {"apex_norms": False, "minutes": None, **values}  # which an older run lacks
        names = [field.name for field in dataclasses.fields(cls)]
        require_known(values, names)
        for name in names:
            require(name in values, f"{name} is missing from the configuration; do not remove it")
        for name in ("model", "trainer"):
            require(isinstance(values[name], Mapping), f"{name} is a group; set one of its keys")
        data = DataConfig.from_dict(values["data"])
        decided = {**database, "sequence_length": data.sequence_length}
        for name, value in decided.items():
            given = values["model"].get(name, value)
            decider = "the database" if name in database else "data.sequence_length"
            require(
                given == value,
                f"model.{name} is {given!r}, but it comes from {decider}, which has {value}; "
                "change it there",
            )
        return cls(
            model=RetroConfig.from_dict(resolved({**values["model"], **decided})),
            data=data,
            optimizer=OptimizerConfig.from_dict(values["optimizer"]),
            parallel=ParallelConfig.from_dict(values["parallel"]),
            checkpoint=CheckpointConfig.from_dict(values["checkpoint"]),
            trainer=values["trainer"],
            seed=values["seed"],
            compile=values["compile"],
            apex_norms=values["apex_norms"],
            minutes=values["minutes"],
        )

    @classmethod
    def continuing(cls, values: Mapping[str, Any], initial: RetroConfig) -> "RunConfig":
        """Build the settings of a run that starts from a model with the config `initial`.

        If it does not retrieve and `values` ask for that, the run adds retrieval to it.
        """
        model, data = (values.get(name) for name in ("model", "data"))
        if not (isinstance(model, Mapping) and isinstance(data, Mapping)):
            return cls.from_dict(values, {})  # which says what is wrong
        stored, free = initial.to_dict(), _FREE_ON_INIT
        length = stored.pop("sequence_length")
        if not initial.retrieves and asks_for_retrieval(model):
            require(
                initial.takes_retrofit,
                f"the model's norm_placement is {initial.norm_placement}, under which new layers "
                "would change its output; retrofit one with pre, sandwich or output",
            )
            free, length = free | _FREE_ON_RETROFIT, min(length, _RETROFIT_SEQUENCE_LENGTH)
            stored |= _UNUSED_BY_A_BASE
        elif model.get("suffix_head") == "auto":  # a preset then leaves the model as it is
            model = {**model, "suffix_head": initial.suffix_head}
        merged = resolved({**stored, **model})
        for name in sorted(model.keys() & stored.keys() - free):
            require(
                merged[name] == stored[name],
                f"model.{name} is {model[name]!r}, and the `init` model has {stored[name]!r}; "
                "leave it out, and any model= preset",
            )
        if data.get("sequence_length") is None:
            chunks = max(1, length // initial.chunk_size)
            data = {**data, "sequence_length": chunks * initial.chunk_size}
        return cls.from_dict({**values, "model": merged, "data": data}, {})

    @property
    def freezes_base(self) -> bool:
        """Whether the base stays as it is, so that checkpoints can leave it out."""
        return self.optimizer.freezes_base(self.model)

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as nested dictionaries."""
        groups = {name: x.to_dict() for name, x in vars(self).items() if isinstance(x, Settings)}
        return vars(self) | groups

    def identity(self) -> dict[str, Any]:
        """Return the settings that a run must keep when it resumes, by their dotted keys."""
        return {"seed": self.seed} | _kept_on_resume(self.data, self.model, self.optimizer)


def default_identity() -> dict[str, Any]:
    """Return the default `identity`, which stands in for settings that an older run lacks."""
    return _kept_on_resume(DataConfig(), RetroConfig(), OptimizerConfig())


def _kept_on_resume(*groups: Settings) -> dict[str, Any]:
    keyed = {x.prefix + name: value for x in groups for name, value in x.to_dict().items()}
    left_out = _FREE_ON_RESUME | _COMPARED_BY_CONTENT
    return {key: value for key, value in keyed.items() if key not in left_out}


def asks_for_retrieval(model: Mapping[str, Any]) -> bool:
    """Return whether the keys `model.*` give a model cross-attention or a suffix head."""
    return bool(model.get("cross_attention_layers")) or model.get("suffix_head") is True


def resolved(model: dict[str, Any]) -> dict[str, Any]:
    """Return the keys `model.*` as a `RetroConfig` takes them."""
    # So that `model.cross_attention_layers=[]` alone turns any preset into its plain decoder.
    if model.get("suffix_head") == "auto":
        layers = model.get("cross_attention_layers", RetroConfig.cross_attention_layers)
        model = model | {"suffix_head": bool(layers)}
    return _resolve_layers(model)


def _resolve_layers(model: dict[str, Any]) -> dict[str, Any]:
    """Count negative cross-attention layers from the top, so that one preset suits any depth."""
    layers = model.get("cross_attention_layers")
    depth = model.get("num_layers", RetroConfig.num_layers)
    if not (isinstance(layers, list) and type(depth) is int):
        return model
    resolved = []
    for layer in layers:
        is_from_top = type(layer) is int and -depth <= layer < 0
        resolved.append(layer + depth if is_from_top else layer)
    return model | {"cross_attention_layers": resolved}
