"""A mixture of experts, for any architecture. The architecture brings the router, which scores the experts."""

from torch import Tensor, nn

from .. import kernels
from .base import Block
from .blocks import Tap
from .specs import ExpertsSpec
from .weights import Routed


class Experts(Block):
    """Gated FFNs, of which a token uses those with the highest scores."""

    def __init__(self, hidden: int, spec: ExpertsSpec, activation: nn.Module, among_all: bool = False) -> None:
        """among_all: whether the shares of all experts add up to 1, and not only those of the chosen."""
        super().__init__()
        self.used = spec.used
        self.among_all = among_all
        self.joined = spec.joined
        self.chosen = Tap()
        self.shares = Tap()
        if spec.joined:
            self.gate_up_proj = Routed(spec.count, hidden, 2 * spec.width)
        else:
            self.gate_proj, self.up_proj = (Routed(spec.count, hidden, spec.width) for _ in range(2))
        self.act_fn = activation
        self.down_proj = Routed(spec.count, spec.width, hidden)

    def forward(self, x: Tensor, scores: Tensor, scales: Tensor | None = None, ranks: Tensor | None = None) -> Tensor:
        """x [..., hidden], scores [..., experts] and a factor for each expert's share -> [..., hidden]

        ranks: like the scores, if the choice goes by other numbers than the shares.
        """
        chosen = self.chosen(kernels.top_k(scores if ranks is None else ranks, self.used))
        shares = self.shares(kernels.chosen_softmax(scores, chosen, scales, self.among_all))
        x = x.unsqueeze(-2)
        if self.joined:
            gate, up = (self.gate_up_proj(x, chosen, half, 2) for half in range(2))
        else:
            gate, up = self.gate_proj(x, chosen), self.up_proj(x, chosen)
        return kernels.weighted_sum(self.down_proj(self.act_fn(gate) * up, chosen), shares)
