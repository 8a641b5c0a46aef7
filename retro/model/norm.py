"""PyTorch's two norms, run through `ops.norm`."""

from torch import Tensor, nn

from retro.config import RetroConfig
from retro.ops.norm import norm


class LayerNorm(nn.LayerNorm):
    feeds_products = False

    def forward(self, x: Tensor) -> Tensor:
        return norm(x, self.weight, self.bias, True, self.eps, self.feeds_products)


class RMSNorm(nn.RMSNorm):
    eps: float
    feeds_products = False

    def forward(self, x: Tensor) -> Tensor:
        return norm(x, self.weight, None, False, self.eps, self.feeds_products)


def make_norm(
    config: RetroConfig, size: int, wanted: object = True, feeds_products: bool = False
) -> nn.Module:
    if not wanted:
        return nn.Identity()
    module = (RMSNorm if config.norm == "rmsnorm" else LayerNorm)(size, config.norm_epsilon)
    module.feeds_products = feeds_products
    return module


def final_norm(config: RetroConfig, size: int, wanted: bool = True) -> nn.Module:
    """The norm after a stack. Post-norm blocks already end with one."""
    return make_norm(config, size, wanted and config.norm_placement != "post")
