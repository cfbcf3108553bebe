"""The fused attention operators."""

import torch
from torch import Tensor
from torch.nn import functional

from planc.training.bridge.operators.layers import pad_last_axes
from planc.training.bridge.operators.table import is_mapped, operator


def by_head(x: Tensor, heads: int) -> Tensor:
    """[batch, heads, tokens, width], from that or from [batch, tokens, heads × width]."""
    return x if x.ndim == 4 else torch.unflatten(x, 2, (heads, -1)).transpose(1, 2)


def _laid_out_as(x: Tensor, like: Tensor) -> Tensor:
    return x if like.ndim == 4 else x.transpose(1, 2).flatten(2)


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, *, scale: float, axis: int = -1, opset: int = 13
) -> Tensor:
    """Return `Softmax(queries @ keys * scale + mask) @ values`, with zeros for queries whose keys are all masked."""
    if axis in (-1, 3) and queries.ndim == keys.ndim == values.ndim == 4 and _fits_kernel(queries, keys, values, mask):
        return functional.scaled_dot_product_attention(queries, keys.mT, values, mask, scale=scale)
    scores = queries @ keys * scale
    scores = scores if mask is None else scores + mask
    return _compute_weights(scores.flatten(axis) if opset < 13 else scores, axis).reshape(scores.shape) @ values


def _compute_weights(scores: Tensor, axis: int) -> Tensor:
    is_masked = scores.isneginf().all(axis, keepdim=True)
    return scores.masked_fill(is_masked, 0).softmax(axis).masked_fill(is_masked, 0)


def _fits_kernel(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> bool:
    """Return whether only `mask` is broadcast. The kernel has no rule for vmap."""
    if not queries.shape[:2] == keys.shape[:2] == values.shape[:2] or any(map(is_mapped, (queries, keys, values))):
        return False
    sizes = keys.shape[3], *queries.shape[2::-1]
    return mask is None or (
        2 <= mask.ndim <= 4
        and not is_mapped(mask)
        and all(size in (1, full_size) for size, full_size in zip(mask.shape[::-1], sizes, strict=False))
    )


@operator("Attention")
def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    past_keys: Tensor | None = None,
    past_values: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    output_count: int = 3,
) -> tuple[Tensor, ...]:
    query_heads = by_head(queries, q_num_heads)
    keys, values = by_head(keys, kv_num_heads), by_head(values, kv_num_heads)
    past_length = 0
    if past_keys is not None and past_values is not None:
        keys, values = torch.cat([past_keys, keys], 2), torch.cat([past_values, values], 2)
        past_length = past_keys.shape[2]
    if mask is not None:
        mask = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask
        mask = pad_last_axes(mask, [0], [keys.shape[2] - mask.shape[-1]], -torch.inf)
    window = left_window_size, 0 if is_causal else right_window_size
    if lengths is not None or max(window) >= 0:
        is_hidden = _find_hidden_keys(query_heads, keys, past_length, lengths, *window)
        mask = torch.where(is_hidden, -torch.inf, 0.0 if mask is None else mask)

    group_size = query_heads.shape[1] // keys.shape[1]
    key_heads, value_heads = (x.repeat_interleave(group_size, 1) if group_size > 1 else x for x in (keys, values))
    scale = query_heads.shape[3] ** -0.5 if scale is None else scale
    if softcap <= 0 and output_count < 4:
        return _laid_out_as(attend(query_heads, key_heads.mT, value_heads, mask, scale=scale), queries), keys, values
    products = query_heads @ key_heads.mT * scale
    capped = softcap * (products / softcap).tanh() if softcap > 0 else products
    scores = capped if mask is None else capped + mask
    weights = _compute_weights(scores, 3)
    intermediate = (products, capped, scores, weights)[qk_matmul_output_mode]
    return (_laid_out_as(weights @ value_heads, queries), keys, values, intermediate)[: max(output_count, 3)]


def _find_hidden_keys(
    queries: Tensor, keys: Tensor, past_length: int, lengths: Tensor | None, left_window: int, right_window: int
) -> Tensor:
    """Return a boolean mask of the keys that are padding or outside a query's window. A window of -1 is unbounded."""
    query_indices, key_indices = (torch.arange(x.shape[2], device=x.device) for x in (queries, keys))
    offsets = key_indices - query_indices[:, None] - past_length
    is_hidden = torch.zeros_like(offsets, dtype=torch.bool)
    if lengths is not None:  # The queries then correspond to the last keys before the padding.
        lengths = lengths.reshape(-1, 1, 1, 1)
        offsets, is_hidden = offsets - lengths + len(query_indices), key_indices >= lengths
    for distances, window in ((offsets, right_window), (-offsets, left_window)):
        if window >= 0:
            is_hidden = is_hidden | (distances > window)
    return is_hidden


@operator("RotaryEmbedding")
def rotate(
    x: Tensor,
    cosines: Tensor,
    sines: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = by_head(x, num_heads)
    turned = rotary_embedding_dim or heads.shape[3]
    cos, sin = ((table if positions is None else table[positions]).unsqueeze(1) for table in (cosines, sines))
    pair_axis = 4 if interleaved else 3
    real, imaginary = torch.unflatten(heads[..., :turned], 3, (-1, 2) if interleaved else (2, -1)).unbind(pair_axis)
    rotated = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], pair_axis).flatten(3)
    return _laid_out_as(torch.cat([rotated, heads[..., turned:]], 3), x)
