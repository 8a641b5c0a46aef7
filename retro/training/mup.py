"""Which parameters learn more slowly in a wider model. `config/mup.py` has the rules."""

from collections.abc import Iterator

from torch import nn

from retro.config import RetroConfig
from retro.model.encoder import Encoder
from retro.model.transformer import TransformerLayer
from retro.model.weights import is_matrix


def possible_growths(config: RetroConfig) -> list[float]:
    """Return every value that `fan_in_growths` could give, whichever layers a rank holds."""
    growths = [config.growth]
    if config.reads_neighbors and config.encoder_num_layers:
        growths.append(config.encoder_layer(0).growth)
    return sorted(
        {size for x in growths for size in (x.hidden, x.ffn, x.attention, x.cross_states)}
    )


def fan_in_growths(model: nn.Module) -> dict[str, float]:
    """Return the growth of each hidden matrix's fan-in, by the matrix's name."""
    growths: dict[str, float] = {}
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        if isinstance(module, TransformerLayer):
            growths |= {prefix + name: growth for name, growth in _of_layer(module)}
        elif isinstance(module, Encoder) and module.projection is not None:
            growths[f"{prefix}projection"] = module.config.growth.hidden
    return growths


def _of_layer(layer: TransformerLayer) -> Iterator[tuple[str, float]]:
    growth = layer.spec.growth
    by_linear = {
        "attention.output": growth.attention,
        "cross_attention.output": growth.attention,
        "feed_forward.output": growth.ffn,
    }
    if (cross := layer.cross_attention) is not None:
        by_linear |= {
            f"cross_attention.{x}": growth.cross_states for x in cross.cross_state_linears
        }
        by_linear |= {f"cross_attention.{x}": 1.0 for x in cross.readout_linears}
    for name, parameter in layer.named_parameters():
        # The second factor of a low-rank update has the rank as its fan-in, which does not grow.
        if is_matrix(name, parameter) or name.endswith(".lora_a"):
            yield name, by_linear.get(name.rpartition(".")[0], growth.hidden)
