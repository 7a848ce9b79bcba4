"""Train the demo model, whose shape is its config.json's: `python training/train.py model/demo`."""

import argparse
import time
from collections import defaultdict
from pathlib import Path
from random import Random
from statistics import fmean

import torch
from batches import Batch, draw_batch, train_tokenizer
from export import export
from network import Network
from torch import Tensor
from torch.nn.functional import cross_entropy

from dsv4.model.config import read_json

STEP_TOKENS = 1024
STAGES = (
    (0.20, (64, 64, 64, 128), (0,)),
    (0.45, (64, 128, 128, 256), (0, 0, 1)),
    (1.00, (64, 128, 256, 512, 512, 128, 1024), (0, 1, 0, 2, 0)),
)
"""Up to each share of the run: the conversations' lengths, and how many drafts are learnt, both taken in turn."""


class Muon(torch.optim.Optimizer):
    """torch's Muon works in bfloat16, which a CPU multiplies several times more slowly."""

    def __init__(self, matrices: list[Tensor], lr: float) -> None:
        super().__init__(matrices, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for matrix in (each for each in group["params"] if each.grad is not None):
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix)).lerp_(matrix.grad, 0.07)
            tall, x = matrix.shape[0] > matrix.shape[1], matrix.grad.lerp(momentum, 0.93)
            x = (x.T if tall else x) / (x.norm() + 1e-12)
            for _ in range(5):  # Newton-Schulz steps towards the nearest orthogonal matrix
                gram = x @ x.T
                x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            matrix.mul_(1 - 0.03 * group["lr"])
            matrix.sub_(x.T if tall else x, alpha=group["lr"] * max(matrix.shape[0] / matrix.shape[1], 1) ** 0.5)


def optimizers(network: Network) -> list[torch.optim.Optimizer]:
    kinds = defaultdict(list)
    for name, tensor in network.tensors.items():
        if tensor.requires_grad:
            if tensor.dim() == 1 or name.endswith(("embed.weight", "ape")):
                kinds["vectors"].append(tensor)
            else:
                dense = min(tensor.shape) >= 64 and ".experts." not in name and name != "head.weight"
                kinds["dense" if dense else "other"].append(tensor)
    groups = [{"params": kinds["vectors"], "lr": 1e-2}, {"params": kinds["other"], "lr": 1.5e-3}]
    return [Muon(kinds["dense"], 8e-3), torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True)]


def losses(network: Network, batch: Batch, digits: Tensor, drafts: int) -> dict[str, Tensor]:
    def ahead(count: int) -> tuple[Tensor, Tensor]:
        """The rows whose token `count` places on is learnt, and those tokens."""
        rows = batch.learnt.roll(-count, 1) & batch.learnt.roll(-1, 1)
        rows[:, -count:] = False
        return rows, batch.ids.roll(-count, 1)[rows]

    streams, (rows, targets) = network.streams(batch.ids, batch.positions), ahead(1)
    each, in_code = cross_entropy(network.logits(streams[rows]), targets, reduction="none"), torch.isin(targets, digits)
    found = {"text": each[~in_code], "code": each[in_code], "indexer": network.indexer_loss[None]}
    for depth in range(1, drafts + 1):
        streams = network.draft_streams(streams, batch.ids.roll(-depth, 1), batch.positions)
        rows, targets = ahead(depth + 1)
        found[f"draft {depth}"] = cross_entropy(network.logits(streams[rows], "mtp.0."), targets, reduction="none")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=3500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    torch.set_num_threads(options.threads)
    torch.set_flush_denormal(True)
    rng, config = Random(options.seed), read_json(options.folder / "config.json")
    tokenizer, network = train_tokenizer(rng, config["vocab_size"]), Network(config)
    digits = torch.tensor([tokenizer.token_to_id(digit) for digit in "0123456789"])

    def rate(step: int) -> float:
        return min((step + 1) / 50, 1, (1 - step / options.steps) / 0.5)

    schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, rate) for optimizer in optimizers(network)]
    log, began = defaultdict[str, list[float]](list), time.monotonic()
    for step in range(options.steps):
        _, lengths, drafts = next(stage for stage in STAGES if step < stage[0] * options.steps)
        length, network.round_experts = lengths[step % len(lengths)], step > 0.92 * options.steps
        batch = draw_batch(rng, tokenizer, STEP_TOKENS // length, length, recall_share=0.85 if length == 64 else 0.5)
        found = losses(network, batch, digits, drafts[step % len(drafts)])
        weights = {"text": 1 / 400, "code": 4 / 400, "indexer": 0.1, "draft 1": 0.5 / 400, "draft 2": 0.5 / 400}
        torch.stack([weights[name] * each.sum() for name, each in found.items()]).sum().backward()
        torch.nn.utils.clip_grad_norm_(network.tensors.values(), 1.0)
        for schedule in schedules:
            schedule.optimizer.step()
            schedule.optimizer.zero_grad()
            schedule.step()
        for name, each in found.items():
            log[name] += each.tolist()
        if (step + 1) % 100 == 0 or step + 1 == options.steps:
            means = ", ".join(f"{name} {fmean(values):.3f}" for name, values in log.items() if values)
            print(f"step {step + 1}, {time.monotonic() - began:.0f} s: {means}", flush=True)
            log.clear()
            export(network, config, tokenizer, options.folder)


if __name__ == "__main__":
    main()
