"""The attention kernels against the reference. Without a GPU, test_backends.py runs this in Triton's interpreter."""

import pytest
import torch

from lowvit.ops.cuda.attention import fused_attention
from lowvit.ops.reference import Reference
from lowvit.quant.attention import QAttention
from lowvit.quant.layers import LayerPlan
from lowvit.quant.quantizer import Spec

# The interpreter has no bf16.
DEVICE, DTYPE, TOLERANCE = ("cuda", torch.bfloat16, 0.02) if torch.cuda.is_available() else ("cpu", torch.half, 0.003)


@pytest.mark.parametrize(
    ("queries", "keys", "features", "bits", "groups", "mask_shape"),
    [
        (70, 70, 16, 4, 2, None),
        (49, 49, 32, 3, 2, (2, 2, 49, 49)),
        (5, 130, 24, 8, 1, (1, 2, 5, 130)),
        (67, 3, 8, 2, 2, (67, 3)),
    ],
)
def test_the_output_and_all_gradients_are_the_references(queries, keys, features, bits, groups, mask_shape):
    torch.manual_seed(0)
    layer, top = QAttention(), 2.0**bits - 1
    layer.attach(LayerPlan("attention", 0, {"softmax": Spec(bits, signed=False, groups=groups)}, peak=True), DEVICE)
    quantizer = layer.softmax_quantizer
    quantizer.assign(torch.tensor([0.8, 1.1])[:groups] / top)  # one head clips its peak
    q, k, v = (torch.randn(2, n, 2, features, device=DEVICE).to(DTYPE).transpose(1, 2) for n in (queries, keys, keys))
    inputs = [q, k, v]
    if mask_shape:
        inputs.append(torch.randn(mask_shape, device=DEVICE).to(DTYPE).float())
        inputs[3][..., 1, :] = inputs[3][..., 0] = -torch.inf
    inputs = [x.requires_grad_() for x in inputs]
    mask, direction = inputs[3] if mask_shape else None, torch.randn_like(q)
    outputs = (
        fused_attention(q, k, v, mask, quantizer.step(), top, 0.3),
        Reference().attend(layer, q.float(), k.float(), v.float(), mask, 0.3, 0.0),
    )
    actual, expected = ([y, *torch.autograd.grad(y, [*inputs, quantizer.log_gain], direction)] for y in outputs)
    errors = [((a.float() - b.float()).norm() / b.float().norm()).item() for a, b in zip(actual, expected, strict=True)]
    assert all(error < TOLERANCE for error in errors), errors
