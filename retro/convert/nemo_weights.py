"""Merging NeMo's state dicts, one for each tensor rank, into one of ours."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from retro.config import RetroConfig
from retro.convert.archive import Archive
from retro.errors import require
from retro.model.retro import RetroModel
from retro.parallel.groups import Groups
from retro.parallel.sharding import shardings_of
from retro.pretrained.mup import folded
from retro.pretrained.nemo import check_frequencies, frequencies, model_names

State = dict[str, Tensor]

WORD_TABLE = "encoder_embedding.word_embeddings.weight"
_WEIGHTS = "model_weights.ckpt"


def read_ranks(archive: Archive, tensor_size: object) -> list[State]:
    """Load each rank's state dict, without the prefixes of NeMo's wrappers.

    `tensor_size` is the number of ranks that the config states, if it does.
    """
    found = {name for name in archive.names if re.fullmatch(rf"mp_rank_\d+/{_WEIGHTS}", name)}
    require(
        not any(name.startswith(("tp_rank_", "model_weights/")) for name in archive.names),
        f"{archive.path} is pipeline-parallel or a distributed checkpoint, so it is not NeMo's "
        "MegatronRetrievalModel; give an archive of that class",
    )
    count = max(1, len(found)) if tensor_size is None else tensor_size
    require(
        type(count) is int and len(found) <= count and 1 <= count <= 1 << 10,
        f"{archive.path} has {len(found)} ranks, and a tensor_model_parallel_size of {count!r}; "
        "correct its config",
    )
    assert isinstance(count, int)
    names = [f"mp_rank_{rank:02d}/{_WEIGHTS}" for rank in range(count)]
    if count == 1 and not found:
        names = [_WEIGHTS]
    for name in names:
        require(
            name in archive.names,
            f"{archive.path} has no {name}, which a tensor size of {count} needs; pack it again "
            "with every rank",
        )
    return [
        {re.sub(r"^(model\.)?(module\.)?", "", key): x for key, x in archive.tensors(name).items()}
        for name in names
    ]


def merge_ranks(ranks: list[State], config: RetroConfig, joins_gate: bool) -> State:
    """Return unsharded fp32 tensors under our names. This empties `ranks`, to save memory."""
    _check_sizes(ranks, config)
    with torch.device("meta"):
        model = RetroModel(config, Groups())
    expected, shardings = model.state_dict(), shardings_of(model)
    # Each of their tensors becomes one of ours, or two if it joins the gate and up projections.
    wanted = {
        f"{theirs}.{kind}": [f"{ours}.{kind}"]
        for theirs, ours in model_names(config, joins_gate).items()
        for kind in ("weight", "bias")
        if f"{ours}.{kind}" in expected
    }
    for name, (our_name,) in wanted.items():
        if joins_gate and ".up." in our_name:
            wanted[name] = [our_name.replace(".up.", ".gate."), our_name]
    for rank in ranks:
        _check_names(rank, wanted, config)

    merged = {}
    for name, our_names in wanted.items():
        shards = [rank.pop(name).detach() for rank in ranks]
        sharding = shardings.get(our_names[0])
        shape = list(expected[our_names[0]].shape)
        if sharding:
            dim = sharding.dim
            require(
                shape[dim] % len(ranks) == 0,
                f"the config calls for {name} {shape}, which {len(ranks)} ranks cannot share; "
                "correct it",
            )
            shape[dim] = shape[dim] // len(ranks) * len(our_names)
        for shard in shards:
            require(
                list(shard.shape) == shape,
                f"{name} is {list(shard.shape)} where the config calls for {shape}; correct it",
            )
            require(
                shard.is_floating_point() and shard.is_cpu and shard.layout == torch.strided,
                f"{name} is not a dense tensor of floats; save the trained model again",
            )
        for index, our_name in enumerate(our_names):
            slices = [shard.chunk(len(our_names))[index].float() for shard in shards]
            if sharding:
                merged[our_name] = torch.cat(slices, sharding.dim)
            else:
                merged[our_name] = slices[0].clone()
    return merged


def _check_sizes(ranks: list[State], config: RetroConfig) -> None:
    """Refuse absurd sizes, which take long to build or overflow even on the meta device."""
    require(
        config.num_layers + config.encoder_num_layers <= len(ranks[0]),
        "the config has more layers than there are tensors; correct it",
    )
    widths = config.hidden_size, config.ffn_width, config.num_heads * config.head_width
    longest = max(size for tensor in ranks[0].values() for size in (0, *tensor.shape))
    require(
        max(*widths, config.learned_positions) <= 16 * longest * len(ranks),
        "the config's sizes are far above those of the tensors; correct it",
    )


def _check_names(rank: State, wanted: Mapping[str, object], config: RetroConfig) -> None:
    for name in wanted:
        require(name in rank, f"the config calls for {name}, which the weights lack; correct it")
    for name in sorted(rank.keys() - wanted.keys()):
        if name.endswith("rotary_pos_emb.inv_freq"):
            check_frequencies(name, rank[name], frequencies(config.rotary_width))
        else:
            require(
                name.endswith("_extra_state"),
                f"the weights have {name}, which the config does not call for; correct it",
            )


def fold_mu_transfer(weights: State, config: RetroConfig, width_ratio: float) -> None:
    """Scale `weights` in place, so that an ordinary model computes what a μ-transfer one does.

    μ-transfer scales attention scores by 8 / head_size instead of 1 / sqrt(head_size), which is
    folded into the queries. It also divides the final states by `width_ratio`, which is folded into
    their norm.
    """
    weights.update(folded(config, weights.items(), 8 / config.head_width**0.5, 1 / width_ratio))
