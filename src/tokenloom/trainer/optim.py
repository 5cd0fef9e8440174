"""Muon for the hidden matrices and AdamW for the rest, as one optimizer.

It is not a `torch.optim.Optimizer`, because building one imports the compiler, which takes seconds.
"""

import math
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from tokenloom.checkpoint.tensors import saved_group
from tokenloom.config.resolved import ResolvedOptimizer
from tokenloom.core.errors import require
from tokenloom.models.network import Network, find_hidden_matrices, find_token_tables
from tokenloom.models.policy import PolicyNetwork
from tokenloom.trainer.orthogonalize import newton_schulz, polar_express

_STACK = 4  # Matrices of one shape are orthogonalized this many at a time.


class MuonAdamW:
    """Updates the parameters that have a gradient, and keeps state for those alone.

    `units` are the sets of whole tensors that are always updated together. They follow from the
    model and the settings, so whichever worker takes a unit computes the same bits for it.

    A run that goes on from `checkpoint` leaves with Muon the tensors that it had there, whatever a new run would.
    Muon orthogonalizes in bfloat16 on a GPU, and with `in_bfloat16` on a CPU too.
    """

    def __init__(
        self,
        model: nn.Module,
        config: ResolvedOptimizer,
        vocab_size: int | None,
        checkpoint: Path | None = None,
        in_bfloat16: bool = False,
    ) -> None:
        self.config, self._in_bfloat16 = config, in_bfloat16
        self.state: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)
        trained = [p for p in model.parameters() if p.requires_grad]
        self._lr_factors = _lr_factors(model, config)
        if isinstance(model, PolicyNetwork):
            own = model.lr_factors()
            self._lr_factors = {p: factor * own.get(p, 1.0) for p, factor in self._lr_factors.items()}
        self._orthogonalize = polar_express if config.recipe == "tuned" else newton_schulz
        hidden: set[Tensor] = set()
        if config.kind == "muon":
            is_ours = isinstance(model, Network | PolicyNetwork)
            hidden = cast(Network, model).hidden_matrices() if is_ours else find_hidden_matrices(model, vocab_size)
            if checkpoint:
                hidden = saved_group(model, checkpoint, "muon") or hidden
        groups = {
            "muon": [p for p in trained if p in hidden],
            "adamw": [p for p in trained if p not in hidden and p.ndim >= 2],
            "adamw, no decay": [p for p in trained if p.ndim < 2],
        }
        self.param_groups: list[dict[str, Any]] = [
            {"name": name, "params": params, "lr": config.lr} for name, params in groups.items()
        ]
        by_shape = defaultdict(list)
        for p in groups["muon"]:
            by_shape[p.shape].append(p)
        self._stacks = [same[i : i + _STACK] for same in by_shape.values() for i in range(0, len(same), _STACK)]
        self.units = self._stacks + [[p] for p in trained if p not in hidden]

    def describe(self) -> str:
        muon, *adamw = (len(group["params"]) for group in self.param_groups)
        return f"Muon for {muon:,} matrices and AdamW for {sum(adamw):,} other tensors" if muon else "AdamW"

    @torch.no_grad()
    def step(self) -> None:
        muon, decayed, plain = self.param_groups
        for stack in self._stacks:
            if stack[0].grad is not None:
                self._muon(stack, muon["lr"])
        for group, weight_decay in ((decayed, self.config.weight_decay), (plain, 0.0)):
            by_factor = defaultdict(list)
            for p in group["params"]:
                if p.grad is not None:
                    by_factor[self._lr_factors[p]].append(p)
            for factor, params in by_factor.items():
                self._adamw(params, group["lr"] * factor, weight_decay)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for p, key in zip(group["params"], saved["params"], strict=True):
                if key in state_dict["state"]:
                    self.state[p] = {name: t.to(p.device) for name, t in state_dict["state"][key].items()}

    def _muon(self, stack: list[Any], lr: float) -> None:
        beta, directions = self.config.beta1, []
        for p in stack:
            if not self.state[p]:
                self.state[p]["momentum"] = torch.zeros_like(p)
            momentum = self.state[p]["momentum"].lerp_(p.grad, 1 - beta)
            directions.append(p.grad.lerp(momentum, beta))  # This is Nesterov momentum.
        # An orthogonal update's entries have an RMS of 1 / sqrt(longer side), and AdamW's about 0.2.
        matrices = torch.stack(directions).flatten(2)  # A convolution's kernel has a row for each output channel.
        scale = 0.2 * math.sqrt(max(matrices.shape[1:]))
        for p, update in zip(stack, self._orthogonalize(matrices, self._in_bfloat16 or matrices.is_cuda), strict=True):
            own_lr = lr * self._lr_factors[p]
            p.mul_(1 - own_lr * self.config.weight_decay).add_(update.reshape(p.shape), alpha=-own_lr * scale)

    def _adamw(self, params: list[Any], lr: float, weight_decay: float) -> None:
        for p in params:
            if not self.state[p]:
                step = torch.zeros((), dtype=torch.float32, device=p.device)
                self.state[p].update(exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p), step=step)
        means, squares, steps = ([self.state[p][key] for p in params] for key in ("exp_avg", "exp_avg_sq", "step"))
        adamw(
            *(params, [p.grad for p in params], means, squares, [], steps),
            fused=True,
            amsgrad=False,
            beta1=self.config.beta1,
            beta2=self.config.beta2,
            lr=lr,
            weight_decay=weight_decay,
            eps=1e-8,
            maximize=False,
        )


def _lr_factors(model: nn.Module, config: ResolvedOptimizer) -> dict[Tensor, float]:
    """The multiplier of each trained parameter. A pattern that would change nothing is refused."""
    multipliers = config.multipliers
    by_role = _role_factors(model, config)
    names = {p: name for name, p in model.named_parameters() if p.requires_grad}
    patterns = {p: next((each for each in multipliers if fnmatchcase(names[p], f"*{each}*")), "") for p in names}
    for pattern in multipliers:
        require(
            pattern in patterns.values(),
            f"{pattern!r} in optimizer.lr_multipliers matches no trained parameter, or none that an earlier pattern "
            f"leaves. Their names begin: {', '.join(list(names.values())[:14])}.",
        )
    return {p: multipliers.get(pattern, by_role.get(p, 1.0)) for p, pattern in patterns.items()}


def _role_factors(model: nn.Module, config: ResolvedOptimizer) -> dict[Tensor, float]:
    tables = model.token_tables() if isinstance(model, Network) else find_token_tables(model)
    factors = {p: config.norm_lr_factor for p in model.parameters() if p.ndim < 2}
    roles = zip(tables.values(), (config.embedding_lr_factor, config.head_lr_factor), strict=False)
    for table, factor in reversed(list(roles)):  # A tied head counts as the embeddings.
        factors |= {p: factor for p in table.parameters() if p.ndim == 2}
    return cast(dict[Tensor, float], factors)
