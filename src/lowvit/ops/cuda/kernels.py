"""The Triton kernels of ``attention.py``. A tensor of four axes comes as a pointer and its strides.

They are tiled as FlashAttention-2 is (Dao, 2023). But a code depends on its row's largest logit, so the forward kernel
cannot rescale as it goes, and finds that first.
"""

import triton
import triton.language as tl


@triton.jit
def _places(tensor: tl.tuple, image: tl.tensor, head: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return tensor[0] + (image * tensor[1] + head * tensor[2]) + (rows * tensor[3] + columns * tensor[4])


@triton.jit
def _load(
    tensor: tl.tuple,
    image: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    FEATURES: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tensor:
    columns = tl.arange(0, WIDE)[None, :]
    inside = (rows[:, None] < count) & (columns < FEATURES)
    return tl.load(_places(tensor, image, head, rows[:, None], columns), inside, 0.0)


@triton.jit
def _store(
    tensor: tl.tuple,
    image: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    FEATURES: tl.constexpr,
    values: tl.tensor,
) -> None:
    columns = tl.arange(0, values.shape[1])[None, :]
    inside = (rows[:, None] < count) & (columns < FEATURES)
    tl.store(_places(tensor, image, head, rows[:, None], columns), values, inside)


@triton.jit
def _logits(
    left: tl.tensor,
    right: tl.tensor,
    scale: tl.tensor,
    mask: tl.tuple,
    image: tl.tensor,
    head: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    logits = tl.dot(left, tl.trans(right)) * scale
    if mask is not None:
        logits += tl.load(_places(mask, image, head, query, key), inside, 0.0).to(tl.float32)
    return tl.where(inside, logits, float("-inf"))


@triton.jit
def _codes(in_steps: tl.tensor, top: tl.tensor) -> tl.tensor:
    return (tl.minimum(in_steps, top) + 12582912.0) - 12582912.0  # 1.5 * 2^23, which rounds ties to even


@triton.jit
def _own_rows(heads: tl.tensor, rows: tl.tensor, OWNED: tl.constexpr) -> tl.tuple:
    tiles = tl.cdiv(rows, OWNED)
    pair, first = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * OWNED
    return pair // heads, pair % heads, first + tl.arange(0, OWNED)


@triton.jit
def forward(
    Q: tl.tuple,
    K: tl.tuple,
    V: tl.tuple,
    mask: tl.tuple,
    steps: tl.tensor,
    output: tl.tuple,
    peaks: tl.tensor,
    shares: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    FEATURES: tl.constexpr,
    WIDE: tl.constexpr,
    OWNED: tl.constexpr,
    TAKEN: tl.constexpr,
) -> None:
    image, head, query = _own_rows(heads, QUERIES, OWNED)
    q, step = _load(Q, image, head, query, QUERIES, FEATURES, WIDE), tl.load(steps + head)
    peak = tl.full([OWNED], -3.4e38, tl.float32)
    for first in range(0, KEYS, TAKEN):
        key = first + tl.arange(0, TAKEN)
        k, inside = _load(K, image, head, key, KEYS, FEATURES, WIDE), (query[:, None] < QUERIES) & (key[None, :] < KEYS)
        logits = _logits(q, k, scale, mask, image, head, query[:, None], key[None, :], inside)
        peak = tl.maximum(peak, tl.max(logits, 1))
    total, sums, inverse = tl.zeros([OWNED], tl.float32), tl.zeros([OWNED, WIDE], tl.float32), 1 / step
    for first in range(0, KEYS, TAKEN):
        key = first + tl.arange(0, TAKEN)
        k, inside = _load(K, image, head, key, KEYS, FEATURES, WIDE), (query[:, None] < QUERIES) & (key[None, :] < KEYS)
        weights = tl.exp(_logits(q, k, scale, mask, image, head, query[:, None], key[None, :], inside) - peak[:, None])
        total += tl.sum(weights, 1)
        sums += tl.dot(_codes(weights * inverse, top).to(q.dtype), _load(V, image, head, key, KEYS, FEATURES, WIDE))
    share, row = 1 / tl.maximum(total, 0.5), (image * heads + head) * QUERIES + query
    _store(output, image, head, query, QUERIES, FEATURES, sums * (step * share)[:, None])
    tl.store(peaks + row, peak, query < QUERIES)
    tl.store(shares + row, share, query < QUERIES)


@triton.jit
def backward(
    Q: tl.tuple,
    K: tl.tuple,
    V: tl.tuple,
    mask: tl.tuple,
    steps: tl.tensor,
    grad: tl.tuple,
    peaks: tl.tensor,
    shares: tl.tensor,
    overlaps: tl.tensor,  # of each query's output and its gradient
    q_grad: tl.tuple,
    k_grad: tl.tuple,
    v_grad: tl.tuple,
    step_grads: tl.tensor,
    mask_grad: tl.tuple,
    top: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    FEATURES: tl.constexpr,
    WIDE: tl.constexpr,
    OWNED: tl.constexpr,
    TAKEN: tl.constexpr,
) -> None:
    """A program owns some keys and then some queries, so that none adds to what another writes."""
    image, head, own = _own_rows(heads, max(QUERIES, KEYS), OWNED)
    step, start = tl.load(steps + head), (image * heads + head) * QUERIES
    k, v = _load(K, image, head, own, KEYS, FEATURES, WIDE), _load(V, image, head, own, KEYS, FEATURES, WIDE)
    of_k, of_v = tl.zeros([OWNED, WIDE], tl.float32), tl.zeros([OWNED, WIDE], tl.float32)
    of_step, inverse = tl.zeros([OWNED], tl.float32), 1 / step
    for first in range(0, QUERIES, TAKEN):  # tiles are (keys, queries)
        query = first + tl.arange(0, TAKEN)
        q = _load(Q, image, head, query, QUERIES, FEATURES, WIDE)
        g = _load(grad, image, head, query, QUERIES, FEATURES, WIDE)
        row, is_query = start + query[None, :], query[None, :] < QUERIES
        peak, share = tl.load(peaks + row, is_query, 0.0), tl.load(shares + row, is_query, 0.0)
        inside = is_query & (own[:, None] < KEYS)
        weights = tl.exp(_logits(k, q, scale, mask, image, head, query[None, :], own[:, None], inside) - peak)
        in_steps = weights * inverse
        codes, of_weights = _codes(in_steps, top), tl.dot(v, tl.trans(g))
        of_v += tl.dot((codes * share).to(g.dtype), g)
        of_step += tl.sum(of_weights * share * (codes - tl.where(in_steps < top, in_steps, 0.0)), 1)
        of_k += tl.dot((weights * share * (of_weights - tl.load(overlaps + row, is_query, 0.0))).to(q.dtype), q)
    _store(k_grad, image, head, own, KEYS, FEATURES, of_k * scale)
    _store(v_grad, image, head, own, KEYS, FEATURES, of_v * step)
    tl.store(step_grads + tl.program_id(0), tl.sum(of_step))

    own_q = _load(Q, image, head, own, QUERIES, FEATURES, WIDE)
    own_g = _load(grad, image, head, own, QUERIES, FEATURES, WIDE)
    own_row, is_own = start + own[:, None], own[:, None] < QUERIES
    own_peak, own_share = tl.load(peaks + own_row, is_own, 0.0), tl.load(shares + own_row, is_own, 0.0)
    overlap, of_q = tl.load(overlaps + own_row, is_own, 0.0), tl.zeros([OWNED, WIDE], tl.float32)
    for first in range(0, KEYS, TAKEN):  # tiles are (queries, keys)
        key = first + tl.arange(0, TAKEN)
        keys, values = (
            _load(K, image, head, key, KEYS, FEATURES, WIDE),
            _load(V, image, head, key, KEYS, FEATURES, WIDE),
        )
        within = is_own & (key[None, :] < KEYS)
        logits = _logits(own_q, keys, scale, mask, image, head, own[:, None], key[None, :], within)
        of_logits = tl.exp(logits - own_peak) * own_share * (tl.dot(own_g, tl.trans(values)) - overlap)
        of_q += tl.dot(of_logits.to(keys.dtype), keys)
        if mask_grad is not None:
            tl.store(_places(mask_grad, image, head, own[:, None], key[None, :]), of_logits, within)
    _store(q_grad, image, head, own, QUERIES, FEATURES, of_q * scale)
