"""Resizing and pooling. Each works on lines and on columns apart, so its filters are found by trying it."""

from collections.abc import Callable

import torch
from torch import Tensor

from lowvit.export.c.matrices import Matrix
from lowvit.export.c.operators.resample import Resample
from lowvit.export.c.tracing.recorder import Recorder

RESAMPLING = {
    *"upsample_nearest2d upsample_bilinear2d upsample_bicubic2d _upsample_nearest_exact2d".split(),
    *"_upsample_bilinear2d_aa _upsample_bicubic2d_aa avg_pool2d _adaptive_avg_pool2d".split(),
    *"max_pool2d_with_indices adaptive_max_pool2d".split(),
}
_AT_ONCE = 16  # lines that are tried


def resampled(recorder: Recorder, addresses: Tensor, call: Callable[[Tensor], Tensor], takes_largest: bool) -> Tensor:
    _, channels, height, width = addresses.shape

    def first_of(images: Tensor) -> Tensor:
        return call(images.expand(1, -1, height, width).contiguous())[0]

    down = torch.cat([first_of(lines[..., None])[..., 0].clone() for lines in torch.eye(height).split(_AT_ONCE)]).T
    across = torch.cat([first_of(lines[:, None])[:, 0].clone() for lines in torch.eye(width).split(_AT_ONCE)]).T
    if down.equal(torch.eye(height)) and across.equal(torch.eye(width)):
        return addresses
    down = down / first_of(torch.ones(1, 1, 1))[0, 0, 0]  # padding that counts in a mean would count in both
    source = recorder.rows(addresses[0].flatten(1).T, in_order=True)
    step = Resample(recorder.name, Matrix(len(down) * len(across), channels), source, down, across, takes_largest)
    return recorder.add(step).T.view(1, channels, len(down), len(across))
