"""Round a linear layer's weights so that its output, not each weight, stays close.

This is GPTQ (Frantar, Ashkboos, Hoefler and Alistarh, 2022), with tokens weighed by their importance.
"""

import torch
from torch import Tensor

from lowvit.calibration.ranges import fit_weight
from lowvit.quant import functional as fn
from lowvit.quant.layers import QLinear

_COLUMNS = 64  # rounded one by one, before their errors reach the other columns in one product
DAMPING = 0.1
REFIT = True


@torch.no_grad()
def round_weights(layer: QLinear, x: Tensor, importance: Tensor) -> None:
    """Adjust the weights and bias of ``layer`` for input ``x``, then fit the weight steps."""
    quantizer = layer.weight_quantizer
    assert quantizer is not None
    seen = layer.quantized("input", x).flatten(0, -2)
    x, share = x.flatten(0, -2), importance.flatten() / importance.sum()
    wanted = layer.weight @ (share @ x)
    centre = share @ seen if layer.bias is not None else torch.zeros_like(x[0])
    root = share.sqrt()[:, None]
    error = ((x - seen) @ layer.weight.T).mul_(root)
    seen = (seen - centre).mul_(root)
    hessian = seen.T @ seen
    hessian.diagonal().add_(DAMPING * hessian.diagonal().mean() + 1e-12)
    order = hessian.diagonal().argsort(descending=True)
    factor = torch.linalg.cholesky(hessian[order][:, order])
    if REFIT:
        layer.weight[:, order] += torch.cholesky_solve((seen.T @ error)[order], factor).T

    fit_weight(quantizer, layer.weight)
    grid = quantizer.grid(layer.weight)
    grid = fn.Grid(*(part.flatten() if isinstance(part, Tensor) else part for part in grid))
    spread = torch.linalg.cholesky(torch.cholesky_inverse(factor), upper=True)
    spread = (spread / spread.diagonal()[:, None]).contiguous()
    columns = layer.weight.T[order].contiguous()
    for start in range(0, len(columns), _COLUMNS):
        end = min(start + _COLUMNS, len(columns))
        errors = torch.empty_like(columns[start:end])
        for i in range(start, end):
            errors[i - start] = columns[i] - fn.to_codes(columns[i], grid) * grid.step
            columns[i + 1 : end].addr_(spread[i, i + 1 : end], errors[i - start], alpha=-1)
        columns[end:].addmm_(spread[start:end, end:].T, errors, alpha=-1)
    # Each weight keeps the value it was rounded from, so training can still tip the close calls.
    layer.weight[:, order] = columns.T
    if layer.bias is not None:
        layer.bias += wanted - quantizer(layer.weight) @ centre
