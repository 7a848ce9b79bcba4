"""Sizes a rank's caches and scratch from the config and the settings alone."""

import math
from dataclasses import dataclass

from dsv4.kernels.ops import SCORE_BYTES
from dsv4.kernels.rows import RowFormat
from dsv4.model.cache import C4, C128, SWA, CacheSpec
from dsv4.model.config import ModelConfig, SetupError
from dsv4.worker.prefix import Geometry, Leaf
from dsv4.worker.settings import EngineSettings

MB = 1 << 20
CPU_CACHE_MB = 512
SCORING_ROWS = 256
"""Prompt rows whose logits exist at once."""
WORKSPACE_BYTES = 64 * MB
"""What an op may take for itself, whatever its size."""
TOP_K_SHORTLIST = 4096
RESUME_SHARE = 0.25
"""Resume points' part of the memory that running windows leave."""


@dataclass(frozen=True)
class Limits:
    """A step's size. It follows from the settings alone, so a group's ranks have the same."""

    sequences: int
    batch_tokens: int
    stream_prefill_tokens: int

    @classmethod
    def of(cls, settings: EngineSettings, on_gpu: bool) -> "Limits":
        given = settings.max_num_seqs, settings.max_batch_tokens, settings.stream_prefill_tokens
        defaults = (256, 4096, 2048) if on_gpu else (32, 256, 256)
        return cls(*(value or default for value, default in zip(given, defaults, strict=True)))

    @property
    def buckets(self) -> list[int]:
        """The row counts for which decode is recorded."""
        most = min(self.sequences, self.batch_tokens)
        sizes = {size << shift for size in (1, 24) for shift in range(most.bit_length())}
        return sorted({size for size in sizes if size < most} | {most})


@dataclass(frozen=True)
class CachePlan:
    geometry: Geometry
    blocks: dict[str, int]
    max_model_len: int


def cache_spec(config: ModelConfig, settings: EngineSettings) -> CacheSpec:
    def row_format(key: str, dim: int, prefix: str, default: str, published: bool) -> RowFormat:
        name = getattr(settings, key)
        if settings.precision == "float32":
            return RowFormat.named("float32", dim)
        if name == "bf16" or (name == "auto" and not published):
            return RowFormat.named("bf16", dim)
        if not published:
            raise SetupError(f"{key} {name} needs the published head sizes (512 with 64 rotated, and 128); use bf16")
        return RowFormat.named(prefix + (default if name == "auto" else name), dim)

    kv = row_format("kv_format", config.head_dim, "kv_", "fp8", (config.head_dim, config.qk_rope_head_dim) == (512, 64))
    index = row_format("indexer_format", config.index_head_dim, "index_", "fp4", config.index_head_dim == 128)
    leaves = ((C4, 4, settings.c4_stride), (C128, 128, settings.c128_stride))
    strides = {SWA: settings.swa_stride} | {
        leaf: size for leaf, ratio, size in leaves if ratio in config.compress_ratios
    }
    return CacheSpec(settings.kv_layout == "unified", kv, index, strides)


def geometry(config: ModelConfig, spec: CacheSpec) -> Geometry:
    stride = spec.strides[SWA]
    tail = math.ceil(config.sliding_window / stride)
    # Each layer's window carries an error one window further, and the last layer's whole tail must be exact.
    replay = (tail + math.ceil((len(config.compress_ratios) - 1) * config.sliding_window / stride)) * stride
    return Geometry((Leaf(name, size, tail if name == SWA else 0) for name, size in spec.strides.items()), replay)


def plan_cache(
    config: ModelConfig, spec: CacheSpec, limits: Limits, budget: int, max_model_len: int | None
) -> CachePlan:
    """Split `budget` bytes among the running states, the windows and the history."""
    if max_model_len and max_model_len > config.max_position_embeddings:
        raise SetupError(f"max_model_len {max_model_len} is over the model's {config.max_position_embeddings}")
    shape, sizes = geometry(config, spec), spec.block_bytes(config)
    window = shape.gapped[0]
    unit_bytes = sum(sizes[leaf.name] * shape.unit // leaf.stride for leaf in shape.solid)
    # A sequence holds its window and the block it writes; with unequal strides, the last boundary's tail too.
    fewest = window.tail * (1 if shape.unit == window.stride else 2) + 1
    states = limits.sequences * spec.slot_bytes(config)
    least_history = math.ceil((max_model_len or 1) / shape.unit) * unit_bytes
    if budget < (needed := states + fewest * sizes[SWA] + least_history):
        raise SetupError(
            f"a cache of {max(budget, 0) // MB} MB is too small: "
            f"{f'max_model_len {max_model_len}' if max_model_len else 'the shortest request'} needs "
            f"{math.ceil(needed / MB)} MB. Raise cache_mb (on a GPU, dp_size), or lower max_model_len or max_num_seqs"
        )

    rest = budget - states
    running = (limits.sequences * fewest + math.ceil(limits.batch_tokens / window.stride)) * sizes[SWA]
    share = min(running + RESUME_SHARE * max(rest - running, 0), rest / 2, rest - least_history) if unit_bytes else rest
    blocks = {SWA: max(int(share // sizes[SWA]), fewest)}
    tokens = (
        (rest - blocks[SWA] * sizes[SWA]) // unit_bytes * shape.unit if unit_bytes else config.max_position_embeddings
    )
    blocks |= {leaf.name: tokens // leaf.stride for leaf in shape.solid}
    return CachePlan(shape, blocks, max_model_len or min(tokens, config.max_position_embeddings))


def scratch_bytes(config: ModelConfig, limits: Limits, dp_size: int, activation_bytes: int) -> int:
    """An upper bound on all that a rank needs besides weights and cache. It does not depend on the context."""
    c, hidden = config, config.hidden_size
    heads = 2 * c.num_attention_heads * c.head_dim + c.index_n_heads * c.index_head_dim + c.o_groups * c.o_lora_rank
    attention = heads * activation_bytes + 4 * (4 * (c.head_dim + c.index_head_dim) + c.index_topk + TOP_K_SHORTLIST)
    per_choice = (hidden + c.moe_intermediate_size) * activation_bytes + 4 * c.n_routed_experts // dp_size
    experts = dp_size * (3 * hidden * activation_bytes + c.num_experts_per_tok * per_choice)
    per_row = 4 * (c.hc_mult + 2) * hidden * activation_bytes + attention + experts
    logits = 4 * c.vocab_size
    sampling = 12 * logits * max(limits.sequences, SCORING_ROWS // 4)
    graphs = limits.buckets[-1] * per_row + sum(limits.buckets) * logits + SCORE_BYTES
    split_attention = 512 * c.num_attention_heads * (4 * c.head_dim + 8)
    tables = 3 * limits.sequences * c.max_position_embeddings // 128 * 4
    return limits.batch_tokens * per_row + SCORE_BYTES + WORKSPACE_BYTES + sampling + graphs + split_attention + tables
