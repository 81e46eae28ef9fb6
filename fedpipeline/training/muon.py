"""Muon (Jordan et al., 2024) for convolutions, which `torch.optim.Muon` does not take."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


def orthogonalise(matrix: Tensor, *, steps: int = 4) -> Tensor:
    """Move every singular value towards 1. The iteration runs on the Gram matrix, which is far smaller."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalise(matrix.T, steps=steps).T
    a, b, c = NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-7)
    gram = matrix @ matrix.T
    factors = []
    for step in range(steps):
        factors.append(factor := torch.addmm(gram, gram, gram, beta=b, alpha=c))
        factor.diagonal().add_(a)
        if step < steps - 1:
            gram = factor @ gram @ factor
    return reduce(torch.matmul, factors) @ matrix


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum at `kernel_lr` for kernels wider than 1 × 1, and AdamW at `lr` for the rest."""

    def __init__(
        self, params: Iterable[nn.Parameter], *, lr: float, kernel_lr: float, weight_decay: float, momentum: float = 0.9
    ) -> None:
        kernels: list[nn.Parameter] = []
        others: list[nn.Parameter] = []
        for parameter in params:
            (kernels if parameter.ndim >= 4 and parameter.shape[2] > 1 else others).append(parameter)
        groups: list[dict[str, Any]] = [{"params": others}, {"params": kernels, "lr": kernel_lr, "momentum": momentum}]
        super().__init__(groups, lr=lr, weight_decay=weight_decay, fused=True)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Take one step. It uses up the kernels' gradients, which is how AdamW comes to skip them."""
        group = self.param_groups[1]
        for kernel in group["params"]:
            if kernel.grad is None:
                continue
            if not self.state[kernel]:
                # AdamW expects a step count in every state that it loads.
                self.state[kernel].update(velocity=torch.zeros_like(kernel), step=torch.tensor(0.0))
            velocity = self.state[kernel]["velocity"].lerp_(kernel.grad, 1 - group["momentum"])
            ahead = kernel.grad.lerp(velocity, group["momentum"]).movedim(1, -1)  # channels last, so nothing is copied
            direction = orthogonalise(ahead.flatten(1)).view(ahead.shape).movedim(-1, 1)
            kernel.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
            kernel.grad = None
        return super().step(closure)
