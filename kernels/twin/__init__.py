"""Every op in plain torch: the definition that the Triton kernels are held to, and the CPU back end."""

from dsv4.kernels.twin.attention import attention, norm_rotate, norm_rotate_store
from dsv4.kernels.twin.compressor import advance_state, compress_store
from dsv4.kernels.twin.dense import linear, rms_norm, swiglu
from dsv4.kernels.twin.hyper import hc_head, hc_post, hc_pre
from dsv4.kernels.twin.indexer import index_query, index_scores, top_k
from dsv4.kernels.twin.moe import choose_experts, lookup_experts, run_experts, weigh_experts

__all__ = [
    "advance_state",
    "attention",
    "choose_experts",
    "compress_store",
    "hc_head",
    "hc_post",
    "hc_pre",
    "index_query",
    "index_scores",
    "linear",
    "lookup_experts",
    "norm_rotate",
    "norm_rotate_store",
    "rms_norm",
    "run_experts",
    "swiglu",
    "top_k",
    "weigh_experts",
]
