"""DeepSeek-V4, from token IDs to logits.

The layers only allocate, take views and call `ops`, so a recording of those calls is the whole forward pass.
"""

import torch
from torch import Tensor

from dsv4.kernels.operands import Mixer, Residual
from dsv4.kernels.ops import Kernels
from dsv4.model.attention import Attention
from dsv4.model.cache import LayerCache, ModelCache
from dsv4.model.config import ModelConfig
from dsv4.model.moe import MoE
from dsv4.model.rope import Rope
from dsv4.model.step import Exchange, Step
from dsv4.model.weights import Weights


class HyperConnection:
    """Mixes the last sublayer's output into the streams, and reads the next one's input from them."""

    def __init__(self, config: ModelConfig, weights: Weights, name: str, norm: str, head: bool = False) -> None:
        streams = config.hc_mult
        outputs = streams if head else (2 + streams) * streams
        fn = weights.vector(f"{name}_fn", outputs, streams * config.hidden_size)
        base, scale = weights.vector(f"{name}_base", outputs), weights.vector(f"{name}_scale", 1 if head else 3)
        self.mixer = Mixer(fn, base, scale, config.hc_eps, config.hc_sinkhorn_iters)
        self.norm = weights.norm(norm, config.hidden_size, config.rms_norm_eps)

    def __call__(self, ops: Kernels, residual: Residual) -> Residual:
        return ops.hc_mix(residual, self.mixer, self.norm)


class Block:
    def __init__(self, config: ModelConfig, weights: Weights, index: int, exchange: Exchange) -> None:
        name, self.ratio = f"layers.{index}", config.compress_ratios[index]
        self.hc_attn = HyperConnection(config, weights, f"{name}.hc_attn", f"{name}.attn_norm")
        self.attn = Attention(config, weights, f"{name}.attn", self.ratio)
        self.hc_ffn = HyperConnection(config, weights, f"{name}.hc_ffn", f"{name}.ffn_norm")
        self.ffn = MoE(config, weights, f"{name}.ffn", index in config.hash_layers, exchange)

    def __call__(
        self,
        ops: Kernels,
        residual: Residual,
        rotations: tuple[Tensor, Tensor],
        step: Step,
        cache: LayerCache,
        hashed: Tensor | None,
    ) -> Residual:
        mix = self.hc_attn(ops, residual)
        y = self.attn(ops, mix.y, rotations, step, cache)
        mix = self.hc_ffn(ops, Residual(mix.streams, y, mix.post, mix.comb))
        return Residual(mix.streams, self.ffn(ops, mix.y, step, hashed), mix.post, mix.comb)


class Model:
    """One rank's part of the model. Its weights are empty until `weights.load`."""

    def __init__(self, config: ModelConfig, weights: Weights, ops: Kernels, exchange: Exchange) -> None:
        self.config, self.ops, self.exchange, self.dtype = config, ops, exchange, weights.dtype
        self.rope = Rope(config, weights.device)
        self.embed = weights.embedding("embed", config.vocab_size, config.hidden_size)
        tables = [f"layers.{index}.ffn.gate.tid2eid" for index in config.hash_layers]
        self.tid2eid = weights.expert_tables(
            tables, config.vocab_size, config.num_experts_per_tok, config.n_routed_experts
        )
        self.layers = [Block(config, weights, index, exchange) for index in range(len(config.compress_ratios))]
        self.hc_head = HyperConnection(config, weights, "hc_head", "norm", head=True)
        self.head = weights.matrix({"head": config.vocab_size}, config.hidden_size)
        weights.check_all_used()

    def __call__(self, step: Step, cache: ModelCache) -> Tensor:
        """Run a step, writing its rows to the cache. Returns the head's input [T, D]."""
        return self.run_layers(step, cache, self.gather_ids(step))

    def gather_ids(self, step: Step) -> Tensor:
        """The group's token IDs, padded and ordered like its gathered hidden rows."""
        if self.exchange.size == 1:
            return step.ids
        group_ids = step.ids.new_empty(sum(step.counts))
        self.ops.launch(self.exchange.gather, step.ids, step.counts, group_ids)
        return group_ids

    def run_layers(self, step: Step, cache: ModelCache, group_ids: Tensor) -> Tensor:
        ops, config = self.ops, self.config
        rotations, residual, hashed = self.rope(ops, step.batch.position), self._embed(step.ids), {}
        if config.hash_layers:
            tables = ops.lookup_experts(group_ids, self.tid2eid).split(config.num_experts_per_tok, 1)
            hashed = dict(zip(config.hash_layers, tables, strict=True))
        for index, (layer, layer_cache) in enumerate(zip(self.layers, cache.layers, strict=True)):
            residual = layer(ops, residual, rotations[layer.ratio], step, layer_cache, hashed.get(index))
        return self.hc_head(ops, residual).y

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ops.linear(hidden, self.head, dtype=torch.float32)

    def _embed(self, ids: Tensor) -> Residual:
        rows, streams, dim = len(ids), self.config.hc_mult, self.config.hidden_size
        residual = Residual(
            ids.new_empty(rows, streams, dim, dtype=self.dtype),
            ids.new_empty(rows, dim, dtype=self.dtype),
            ids.new_empty(rows, streams, dtype=torch.float32),
            ids.new_empty(rows, streams, streams, dtype=torch.float32),
        )
        self.ops.launch(_copy_to_streams, ids, self.embed, residual)
        return residual


def _copy_to_streams(ids: Tensor, embed: Tensor, out: Residual) -> None:
    """Make the embedding a pending output that every stream takes whole."""
    out.y.copy_(embed.index_select(0, ids.clamp_min(0)))
    out.post.fill_(1)
    out.comb.zero_()
    out.streams.zero_()
