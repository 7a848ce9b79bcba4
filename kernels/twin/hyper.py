"""Twins of the hyper-connection mixes."""

import torch
from torch import Tensor

from dsv4.kernels.operands import Mixer, Norm
from dsv4.kernels.twin.common import inverse_rms, normalise


def _merge(streams: Tensor, mixer: Mixer, norm: Norm, out: Tensor) -> Tensor:
    """Write the merged streams to `out`, and return the projection [T, M]."""
    streams, count = streams.float(), streams.shape[1]
    flat = streams.flatten(1)
    mixes = (flat @ mixer.fn.T).mul_(inverse_rms(flat, norm.eps))
    pre = torch.sigmoid(mixes[:, :count] * mixer.scale[0] + mixer.base[:count]) + mixer.eps
    out.copy_(normalise(torch.bmm(pre[:, None], streams)[:, 0], norm))
    return mixes


def hc_head(streams: Tensor, mixer: Mixer, norm: Norm, out: Tensor) -> None:
    _merge(streams, mixer, norm, out)


def hc_pre(streams: Tensor, mixer: Mixer, norm: Norm, out: Tensor, post: Tensor, comb: Tensor) -> None:
    mixes, count = _merge(streams, mixer, norm, out), streams.shape[1]
    post.copy_(2 * torch.sigmoid(mixes[:, count : 2 * count] * mixer.scale[1] + mixer.base[count : 2 * count]))
    logits = mixes[:, 2 * count :] * mixer.scale[2] + mixer.base[2 * count :]
    matrix = logits.T.contiguous().view(count, count, -1).softmax(1) + mixer.eps  # rows last: the sums vectorise
    eps = matrix.new_tensor(mixer.eps)
    for dim in [0] + [1, 0] * (mixer.rounds - 1):
        matrix.div_(matrix.sum(dim, keepdim=True).add_(eps))
    comb.copy_(matrix.permute(2, 0, 1))


def hc_post(streams: Tensor, y: Tensor, post: Tensor, comb: Tensor, out: Tensor) -> None:
    torch.addcmul(torch.bmm(comb.mT, streams.float()), post[:, :, None], y.float()[:, None], out=out)
