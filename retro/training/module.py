"""The Lightning module."""

import dataclasses
import logging
import math
import os
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import DDPStrategy, DeepSpeedStrategy
from pytorch_lightning.trainer.states import TrainerFn
from torch import Tensor, nn

from retro.checkpoint.stored_model import StoredModel
from retro.config import OptimizerConfig, RetroConfig
from retro.config.run import Compile, check_compile
from retro.datasets.packed import Condition
from retro.errors import RetroError, require
from retro.model.compiler import Compiler
from retro.model.flops import flops_per_token
from retro.model.inputs import count_targets
from retro.model.loading import meta_model, resharded
from retro.model.retro import RetroModel, RetroOutput
from retro.model.retrofit import freeze_base
from retro.model.sources import open_model
from retro.model.weights import seeded_init
from retro.ops.hardware import peak_flops, peak_memory, synchronize
from retro.ops.tensors import matmul_dtype
from retro.parallel.collectives import all_gather_object, raw_all_reduce
from retro.parallel.gradients import complete_gradients, gradient_norm
from retro.parallel.groups import Group, Groups
from retro.retrieval.database import Database
from retro.tokenizer import Tokenizer
from retro.tokenizer.loading import tokenizer_files, tokenizer_from
from retro.training.apex import check_apex, fuse_norms
from retro.training.batches import Inputs, MicroBatch, plain_inputs
from retro.training.compiling import estimated_seconds, repays_compiling
from retro.training.lightning_checkpoint import gather_checkpoint, shard_checkpoint
from retro.training.metrics import Meter, log_metrics
from retro.training.optimizer import make_optimizer
from retro.training.pipeline import Pipeline, Stage
from retro.training.strategy import MegatronStrategy, groups_of, host_group_of, settle_buckets

log = logging.getLogger(__name__)

_CONDITION_SUFFIXES = {"retrieval": "", "random": "_random"}  # of a metric's name
_HIGHEST_LOSS = math.log(sys.float_info.max)  # whose perplexity is still a number
_NO_CONFIG = (
    "model is missing, and no checkpoint records it; give the RetroConfig, as in "
    "RetroModule.load_from_checkpoint(path, model=config)"
)


class RetroModule(pl.LightningModule):
    """Trains a new model, which is built once the process groups exist, or a given one.

    Batches come from a `RetroDataModule`, or from any loader of dictionaries with the arguments of
    `RetroModel.forward`. Each of the latter weighs the same in a step, as is usual in Lightning.

    With `minutes`, the schedule follows the time spent on training, and ends then.
    In a pipeline, a batch is all of a step's micro-batches, and `training_step` runs both passes.
    """

    model: RetroModel

    def __init__(
        self,
        model: RetroConfig | RetroModel | StoredModel | Mapping[str, Any] | None = None,
        optimizer: OptimizerConfig | Mapping[str, Any] | None = None,
        *,
        seed: int = 0,
        compile: Compile = "auto",
        apex_norms: bool = False,
        minutes: float | None = None,
    ) -> None:
        super().__init__()
        check_compile(compile)
        if model is None:
            raise RetroError(_NO_CONFIG)
        if isinstance(model, Mapping):  # as a checkpoint holds it
            model = RetroConfig.from_dict(model)
        if isinstance(optimizer, Mapping):
            optimizer = OptimizerConfig.from_dict(optimizer)
        self.config = model if isinstance(model, RetroConfig) else model.config
        self.tokenizer: Tokenizer | None = getattr(model, "tokenizer", None)
        self._stored = model if isinstance(model, StoredModel) else None
        if isinstance(model, RetroModel):
            self.model = model.train()
        self.optimizer_config = optimizer or OptimizerConfig()
        self.seed = seed
        self.meter = Meter()
        self.compiles = compile
        self.apex_norms = apex_norms
        self.minutes = minutes
        self._micro_batches: tuple[int, int] | None = None
        self._pipeline: Pipeline | None = None
        self._checked_step: int | None = None  # after which a loss was last computed
        self._plain_targets: list[int] = []  # of each of this step's batches that is a dictionary

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Load a `.ckpt` file as Lightning does, or the weights of a run, checkpoint or model."""
        if not (isinstance(checkpoint_path, str | os.PathLike) and os.path.isdir(checkpoint_path)):
            return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
        device = kwargs.pop("map_location", next(iter(args), None))
        for name in ("strict", "weights_only"):  # a folder is always loaded so
            kwargs.pop(name, None)
        module = cls(open_model(checkpoint_path), **kwargs)
        module.configure_model()
        return module.to(device or "cpu")

    def bind(
        self,
        database: Database | None,
        sequence_length: int,
        micro_batches: tuple[int, int] | None = None,
    ) -> None:
        """Take the tokenizer and the length to learn with, and micro-batches' size and count."""
        if database:
            database.check_model(self.config, self.tokenizer)
            self.tokenizer = database.tokenizer.chatting_like(self.tokenizer)
        self._micro_batches = micro_batches
        self.config = dataclasses.replace(self.config, sequence_length=sequence_length)

    @property
    def groups(self) -> Groups:
        """Return the groups that split the model. Under Lightning's own DDP it stays whole."""
        is_whole = self._trainer is None or _is_plain_ddp(self.trainer)
        return Groups() if is_whole else groups_of(self.trainer)

    @property
    def data_group(self) -> Group:
        """Return the ranks that share a step's batch."""
        return Group.world() if _is_plain_ddp(self.trainer) else self.groups.data

    def configure_model(self) -> None:
        if self._trainer:  # `load_from_checkpoint` has none
            check_apex(self.trainer, optimizer=self.optimizer_config.apex, norms=self.apex_norms)
        groups, given = self.groups, getattr(self, "model", None)
        groups.layout.check_model(self.config)
        if given is not None:
            self.model = given if given.groups == groups else resharded(given, groups)
        elif self._stored:
            self.model = RetroModel.from_pretrained(
                self._stored, groups, dtype=torch.float32
            ).train()
        else:
            with seeded_init(self.seed):
                self.model = RetroModel(self.config, groups)
        self.model.config, self.model.tokenizer = self.config, self.tokenizer
        self.optimizer_config.check_model(self.config)
        if self.optimizer_config.freezes_base:
            freeze_base(self.model)
        if self.apex_norms and self._trainer:
            fuse_norms(self.model)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Load weights, into a model that is built first if need be, as after `ddp_spawn`."""
        if not hasattr(self, "model"):
            self.configure_model()
        return super().load_state_dict(*args, **kwargs)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Lightning leaves fp16 gradients scaled for a fused optimizer, too early to clip them.
        fused = getattr(self.trainer.precision_plugin, "scaler", None) is None
        return make_optimizer(self, self.optimizer_config, self.model.groups.replicas, fused)

    def forward(self, *args: Any, **kwargs: Any) -> RetroOutput:
        if not hasattr(self, "model"):
            self.configure_model()
        output: RetroOutput = self.model(*args, **kwargs)
        return output

    def on_fit_start(self) -> None:
        replicated = self.trainer.strategy.model
        if self.model.groups.pipeline.size > 1:
            replicated = self._start_pipeline()
        # The encoder is listed last, but runs before most of the decoder.
        named = sorted(self.model.named_parameters(), key=lambda x: not x[0].startswith("encoder"))
        settle_buckets(replicated, (parameter for _, parameter in named))

    def on_validation_start(self) -> None:
        if self.model.groups.pipeline.size > 1 and self._pipeline is None:
            self._start_pipeline()

    def on_test_start(self) -> None:
        self.on_validation_start()

    def teardown(self, stage: str) -> None:
        self._pipeline, self._plain_targets = None, []

    def _start_pipeline(self) -> nn.Module:
        strategy = self.trainer.strategy
        assert isinstance(strategy, MegatronStrategy)
        require(
            self._micro_batches, "a pipeline takes its batches from a RetroDataModule; give one"
        )
        assert self._micro_batches is not None
        stage: nn.Module = Stage(self.model, self._micro_batch_context)
        if self.trainer.state.fn == TrainerFn.FITTING:
            stage = strategy.replicate(stage)
        self._pipeline = Pipeline(stage, self.model, *self._micro_batches)
        return stage

    def _micro_batch_context(self, number: Tensor) -> AbstractContextManager[Any]:
        self._seed_dropout(number)
        return self.trainer.precision_plugin.forward_context()

    def _seed_dropout(self, number: Tensor | int) -> None:
        """A resumed run drops what it would have dropped. Ranks with equal states drop alike."""
        if self.model.training and (self.config.dropout or self.config.attention_dropout):
            groups = self.model.groups
            place = groups.pipeline.rank, groups.context.rank, groups.sequence.rank
            torch.manual_seed(hash((self.seed, int(number), *(place if any(place) else ()))))

    def on_train_start(self) -> None:
        total = self.trainer.estimated_stepping_batches
        require(
            self.minutes or 0 < total < float("inf"),
            "the schedule needs an end; set trainer.max_steps",
        )
        self.total_steps = 0 if self.minutes else int(total)
        self._time_spent = self._share_of_time()
        with self.trainer.precision_plugin.forward_context():
            dtype = matmul_dtype(next(self.parameters()))
        self._flops_per_token = self._count_flops()
        self._peak_flops = peak_flops(self.device, dtype) * self.trainer.world_size
        if self.compiles is True or (self.compiles == "auto" and self._repays_compiling(dtype)):
            self.model.compile_blocks(Compiler(falls_back=self.compiles == "auto"))
            self.meter.exclude_next_step()
            if self.trainer.is_global_zero:
                log.info("Compiling the blocks, so the first step may take a minute or two")
        self.meter.start()

    def on_train_end(self) -> None:
        self.model.compile_blocks(None)

    def _count_flops(self) -> float:
        """Return those of one token in the whole model, of which this rank may hold a part."""
        whole = self.model
        if whole.groups.tensor.size > 1 or whole.groups.pipeline.size > 1:
            whole = meta_model(self.config, Groups())
            if self.optimizer_config.freezes_base:
                freeze_base(whole)
        return flops_per_token(whole)

    def _repays_compiling(self, dtype: torch.dtype) -> bool:
        if self._micro_batches is None or self.apex_norms:  # shapes may vary; Apex would not run
            return False
        rows, count = self._micro_batches
        work = self._flops_per_token, rows, count * self.total_steps
        seconds = 60 * self.minutes if self.minutes else estimated_seconds(self.model, *work)
        return repays_compiling(self.model, dtype, seconds)

    def _share_of_time(self) -> float:
        """By the first rank's clock, so that all take the same steps."""
        if not self.minutes:
            return 0.0
        return self.trainer.strategy.broadcast(self.meter.seconds) / (60 * self.minutes)

    def is_finished(self) -> bool:
        if self.minutes:
            self._time_spent = self._share_of_time()
            return self._time_spent >= 1
        return self.global_step >= self.trainer.estimated_stepping_batches

    def training_step(self, batch: MicroBatch | Inputs, batch_idx: int = 0) -> Tensor:
        self._batch_step = self.global_step
        # Lightning and DDP average over micro-batches and replicas; the shares are to be summed.
        batches = self.trainer.accumulate_grad_batches * self.data_group.size
        averaged = batches * self.model.groups.context.size
        if not isinstance(batch, MicroBatch):
            batch = self._weighed_equally(plain_inputs(batch), batches)
        targets = max(1, batch.step_targets)
        if self._pipeline:
            self._clear_gradients(self.trainer.optimizers[0])
            share = self._pipeline.run(batch.inputs, batch.number, averaged / targets) / averaged
        else:
            self._seed_dropout(batch.number)
            (total,) = self.model.run_stage(**batch.inputs)
            share = total / targets
        self.meter.add_loss(share)
        return share * averaged

    def _weighed_equally(self, inputs: Inputs, batches: int) -> MicroBatch:
        """Make `inputs` one of a step's `batches`, of which no other is known yet."""
        self._plain_targets.append(self._count_targets(inputs))
        number = self.trainer.fit_loop.total_batch_idx * self.data_group.size + self.data_group.rank
        return MicroBatch(inputs, number, self._plain_targets[-1] * batches)

    def _count_targets(self, inputs: Inputs) -> int:
        return count_targets(self.config, inputs["input_ids"], inputs["targets"])

    def _clear_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        # Under DDP they are views of its buckets, and new ones would double their memory.
        optimizer.zero_grad(set_to_none=self.model.groups.replicas.size == 1)

    def optimizer_zero_grad(
        self, epoch: int, batch_idx: int, optimizer: torch.optim.Optimizer
    ) -> None:
        if not self._pipeline:
            self._clear_gradients(optimizer)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if not self._pipeline:
            super().backward(loss, *args, **kwargs)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        settings = self.optimizer_config
        if self.minutes:
            factor = settings.lr_factor_at(self.global_step, self._time_spent)
        else:
            factor = settings.lr_factor(self.global_step, self.total_steps)
        self._lr = settings.lr * factor
        for group in optimizer.param_groups:
            group["lr"] = (settings.base_lr or 0) * factor if group.get("is_base") else self._lr
        complete_gradients(self.model, self.model.groups)
        self._grad_norm = gradient_norm(self.model, self.model.groups)

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        if gradient_clip_val is None or gradient_clip_val <= 0:
            return
        if gradient_clip_algorithm == "value":
            torch.nn.utils.clip_grad_value_(self.parameters(), gradient_clip_val)
        else:
            torch.nn.utils.clip_grads_with_norm_(
                self.parameters(), gradient_clip_val, self._grad_norm
            )

    def on_train_batch_end(self, outputs: Any, batch: MicroBatch | Inputs, batch_idx: int) -> None:
        if self.global_step == self._batch_step:  # gradients are still accumulating
            return
        if isinstance(batch, MicroBatch):
            loss = self.meter.end_step(batch.step_targets)
        else:
            counts, self._plain_targets = self._plain_targets, []
            loss = self.meter.end_step(sum(counts) * self.data_group.size)
            loss = loss * self.trainer.accumulate_grad_batches / len(counts)  # fewer end an epoch
        step, interval = self.global_step, self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        if self.is_finished():
            self.trainer.should_stop = True  # which makes Lightning validate one last time
        if self.trainer.should_stop or (interval and step % interval == 0):
            loss = raw_all_reduce(loss, self.data_group)
            require(
                loss.isfinite(),
                f"the loss is {loss.item()} at step {step}; train anew with a lower optimizer.lr",
            )
            metrics = {"train_loss": loss.item(), "grad_norm": self._grad_norm.item()}
            log_metrics(self, metrics | {"learning_rate": self._lr} | self._efficiency())

    def _efficiency(self) -> dict[str, float]:
        """Return the speed since the last call, and the memory of the fullest rank."""
        metrics = self.meter.read()
        peaks = all_gather_object(peak_memory(self.device), host_group_of(self.trainer))
        if self._micro_batches:  # or else the length, and so the work for a token, is not known
            flops = metrics["tokens_per_second"] * self._flops_per_token
            metrics["mfu"] = flops / self._peak_flops
        return metrics | {"peak_memory_gib": max(peaks) / 2**30}

    def on_validation_epoch_start(self) -> None:
        synchronize(self.device)  # so that the last step counts as training
        self.meter.pause()
        self._validation: dict[str, Tensor] = {}  # the total loss, and the count of targets

    def validation_step(
        self,
        batch: dict[Condition, list[Inputs]] | Inputs,
        batch_idx: int = 0,
        dataloader_idx: int | None = None,
    ) -> None:
        has_conditions = isinstance(batch, Mapping) and "retrieval" in batch
        conditions: Any = batch if has_conditions else {"retrieval": [plain_inputs(batch)]}
        loader = "" if dataloader_idx is None else f"/loader_{dataloader_idx}"
        for condition, micro_batches in conditions.items():
            key = _CONDITION_SUFFIXES[condition] + loader
            for inputs in micro_batches:
                if self._pipeline:
                    total = self._pipeline.run(inputs)
                else:
                    (total,) = self.model.run_stage(**inputs)
                count = total.new_full((), self._count_targets(inputs), dtype=torch.double)
                sums = torch.stack([total.double(), count])
                self._validation[key] = self._validation.get(key, 0) + sums

    def on_validation_epoch_end(self) -> None:
        metrics = self._mean_losses("val_loss")
        self._checked_step = self.global_step
        if not self.trainer.sanity_checking:
            log_metrics(self, metrics)
        self.meter.start()

    def on_test_epoch_start(self) -> None:
        self._validation = {}

    def test_step(
        self, batch: Inputs, batch_idx: int = 0, dataloader_idx: int | None = None
    ) -> None:
        RetroModule.validation_step(self, batch, batch_idx, dataloader_idx)

    def on_test_epoch_end(self) -> None:
        log_metrics(self, self._mean_losses("test_loss"))

    def _mean_losses(self, name: str) -> dict[str, float]:
        """Return the losses over all the epoch's targets, under keys that start with `name`."""
        metrics = {}
        for key, sums in self._validation.items():
            loss, count = raw_all_reduce(sums, self.data_group).tolist()
            metrics[name + key] = mean = loss / max(1, count)
            require(
                mean < _HIGHEST_LOSS or self.trainer.state.fn != TrainerFn.FITTING,
                f"the loss is {mean:g} at step {self.global_step}; train anew with a lower "
                "optimizer.lr",
            )
        return metrics

    @torch.no_grad()
    def check_last_step(self, inputs: Inputs) -> None:
        """Refuse weights that the last step has ruined, which only a further pass can show."""
        if self._checked_step != self.global_step:
            batch: dict[Condition, list[Inputs]] = {"retrieval": [inputs]}
            self._validation = {}
            self.eval()
            with self.trainer.precision_plugin.forward_context():
                self.validation_step(batch)
            self.train()
            self._mean_losses("loss")

    def predict_step(
        self, batch: Inputs | Tensor, batch_idx: int = 0, dataloader_idx: int = 0
    ) -> RetroOutput:
        output: RetroOutput = self(**batch) if isinstance(batch, Mapping) else self(batch)
        return output

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["seconds"] = self.meter.seconds
        key = self.CHECKPOINT_HYPER_PARAMS_KEY  # which `load_from_checkpoint` builds a module from
        checkpoint[key] = {**self._arguments(), **checkpoint.get(key, {})}
        if self.tokenizer:
            checkpoint["tokenizer"] = tokenizer_files(self.tokenizer)
        gather_checkpoint(checkpoint, self, self.model)

    def _arguments(self) -> dict[str, Any]:
        """Return those of `__init__` as plain values, which `weights_only` can load."""
        return {
            "model": self.config.to_dict(),
            "optimizer": self.optimizer_config.to_dict(),
            "seed": self.seed,
            "compile": self.compiles,
            "apex_norms": self.apex_norms,
            "minutes": self.minutes,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._trainer:  # which resumes; a module that is only loaded starts its own clock
            self.meter.seconds = checkpoint["seconds"]
        if self.tokenizer is None and "tokenizer" in checkpoint:
            self.tokenizer = self.model.tokenizer = tokenizer_from(checkpoint["tokenizer"])
        shard_checkpoint(checkpoint, self, self.model.groups)


def _is_plain_ddp(trainer: pl.Trainer) -> bool:
    is_splitting = isinstance(trainer.strategy, MegatronStrategy | DeepSpeedStrategy)
    return isinstance(trainer.strategy, DDPStrategy) and not is_splitting
