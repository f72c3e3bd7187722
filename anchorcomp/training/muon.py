"""Muon (Jordan et al., 2024): orthogonalized momentum for matrices, and Adam-like updates for vectors.

torch.optim.Muon accepts no convolutions, and iterates in bf16, which most CPUs only emulate.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM = 0.95
SECOND_MOMENT_DECAY = 0.99
ADAM_UPDATE_RMS = 0.2  # gives orthogonal updates the size of Adam's, so that one learning rate suits both


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Bring the singular values of `matrices`, [B, m, n] with m <= n, near 1 by Newton-Schulz iteration."""
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """Has one group and one stacked state for each parameter shape, which batches the small operations."""

    def __init__(self, parameters: Iterable[nn.Parameter], weight_decay: float = 0.0) -> None:
        super().__init__(_group_by_shape(parameters), {"lr": 0.0, "decay": weight_decay})

    def add_parameters(self, parameters: Iterable[nn.Parameter], *, lr_scale: float) -> None:
        """Also optimise `parameters`, at `lr_scale` times the trainer's learning rate."""
        for group in _group_by_shape(parameters):
            self.add_param_group(group | {"lr_scale": lr_scale})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = group["params"]
            gradient = torch.stack([parameter.grad for parameter in parameters])
            state = self.state[parameters[0]]
            momentum = state.setdefault("momentum", torch.zeros_like(gradient)).lerp_(gradient, 1 - MOMENTUM)
            update = gradient.lerp(momentum, MOMENTUM)  # Nesterov
            if gradient.ndim > 2:
                matrices = update.flatten(2)
                if matrices.shape[1] > matrices.shape[2]:
                    matrices = orthogonalize_matrices(matrices.mT).mT
                else:
                    matrices = orthogonalize_matrices(matrices)
                update = (matrices * ADAM_UPDATE_RMS * max(matrices.shape[1:]) ** 0.5).reshape(gradient.shape)
                torch._foreach_mul_(parameters, 1 - group["lr"] * group["decay"])
            else:
                squared = gradient.square()
                second_moment = state.setdefault("second", squared).lerp_(squared, 1 - SECOND_MOMENT_DECAY)
                update /= second_moment.sqrt() + 1e-8
            torch._foreach_add_(parameters, update.unbind(), alpha=-group["lr"])


def _group_by_shape(parameters: Iterable[nn.Parameter]) -> list[dict[str, Any]]:
    by_shape = defaultdict(list)
    for parameter in parameters:
        by_shape[parameter.shape].append(parameter)
    return [{"params": group} for group in by_shape.values()]
