"""Twins of the routing and expert ops."""

import torch
from torch import Tensor

from dsv4.kernels.operands import PAD, Batch, Experts
from dsv4.kernels.twin.dense import swiglu
from dsv4.kernels.twin.quant import dequantize


def _scores(logits: Tensor) -> Tensor:
    return torch.nn.functional.softplus(logits).sqrt()


def lookup_experts(ids: Tensor, table: Tensor, out: Tensor) -> None:
    out.copy_(table[ids].masked_fill_((ids == PAD)[:, None], PAD))


def choose_experts(logits: Tensor, bias: Tensor, batch: Batch, out: Tensor) -> None:
    best = (_scores(logits) + bias).argsort(descending=True, stable=True)[:, : out.shape[1]]
    out.copy_(best.masked_fill((batch.slot == PAD)[:, None], PAD))


def weigh_experts(logits: Tensor, experts: Tensor, scale: float, out: Tensor) -> None:
    scores = _scores(logits.gather(1, experts.clamp_min(0).long())).masked_fill_(experts == PAD, 0)
    out.copy_(scores / (scores.sum(1, keepdim=True) + 1e-20) * scale)


def run_experts(x: Tensor, experts: Tensor, weights: Tensor, own: Experts, out: Tensor) -> None:
    chosen, order = (experts.flatten() - own.first).sort(stable=True)
    present, counts = (part.tolist() for part in chosen.unique_consecutive(return_counts=True))
    row_groups, weight_groups = (order // experts.shape[1]).split(counts), weights.flatten()[order, None].split(counts)
    x, total = x.float(), torch.zeros_like(x, dtype=torch.float32)
    for expert, rows, weight in zip(present, row_groups, weight_groups, strict=True):
        if 0 <= expert < len(own.w1.data):
            inputs = x.index_select(0, rows)
            hidden = inputs @ dequantize(own.w1[expert]).T
            swiglu(hidden, inputs @ dequantize(own.w3[expert]).T, own.limit, hidden)
            total.index_add_(0, rows, hidden.mul_(weight) @ dequantize(own.w2[expert]).T)
    out.copy_(total)
