"""The fused operators that ONNX Runtime's optimizers write, each by the plain ones that it stands for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from planc.training.bridge.operators.attention import attention, by_head, rotate
from planc.training.bridge.operators.layers import convolve, gemm, layer_norm, rms_norm
from planc.training.bridge.operators.table import OPERATORS, operator

EPSILON = 1e-12
MASKED = -10_000.0
"""ONNX Runtime's defaults."""


@operator("com.microsoft.FusedConv")
def fused_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    added: Tensor | None = None,
    *,
    activation: str = "Identity",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Tensor:
    y = convolve(x, weight, bias, **window)
    activated: Tensor = OPERATORS[activation].function(y if added is None else y + added, *activation_params)
    return activated


@operator("com.microsoft.FusedGemm")
def fused_gemm(a: Tensor, b: Tensor, c: Tensor | None = None, activation: str = "Identity", **options: Any) -> Tensor:
    settings = {key.removeprefix("activation_"): options.pop(key) for key in list(options) if "activation" in key}
    activated: Tensor = OPERATORS[activation].function(gemm(a, b, c, **options), **settings)
    return activated


@operator("com.microsoft.FusedMatMul")
def fused_product(
    a: Tensor,
    b: Tensor,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = a.movedim(0, -2) if transBatchA else a, b.movedim(0, -2) if transBatchB else b
    return alpha * ((a.mT if transA else a) @ (b.mT if transB else b))


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = EPSILON,
) -> tuple[Tensor, ...]:
    total = x + skip if bias is None else x + skip + bias
    variance, mean = torch.var_mean(total, -1, correction=0, keepdim=True)
    return layer_norm(total, scale, shift, epsilon=epsilon), mean, (variance + epsilon).rsqrt(), total


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, epsilon: float = EPSILON
) -> tuple[Tensor, ...]:
    total = x + skip if bias is None else x + skip + bias
    gain = (total.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return rms_norm(total, scale, epsilon=epsilon), torch.zeros_like(gain), gain, total


@operator("com.microsoft.EmbedLayerNormalization")
def embed(
    tokens: Tensor,
    segments: Tensor | None,
    word_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = EPSILON,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    total = word_table[tokens] + (position_table[: tokens.shape[1]] if positions is None else position_table[positions])
    if segments is not None and segment_table is not None:
        total = total + segment_table[segments]
    lengths = torch.zeros_like(tokens[:, 0]) if mask is None else (mask == 1).sum(1, dtype=mask.dtype)
    return layer_norm(total, scale, shift, epsilon=epsilon), lengths, total


@operator("com.microsoft.RotaryEmbedding")
def rotate_at(
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    if positions.numel() == 1:  # That of the first token.
        positions = positions.reshape(1, 1) + torch.arange(x.shape[-2], device=x.device)
    heads, turned = num_heads or x.shape[-1] // (2 * cosines.shape[1]), 2 * cosines.shape[1]
    return rotate(x, cosines, sines, positions, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=turned)


@operator("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_keys: Tensor | None = None,
    past_values: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = MASKED,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
    parts = [by_head(each, num_heads) for each in (queries, keys, values)]
    if bias is not None:
        biases = bias.split([part.shape[1] * part.shape[3] for part in parts])  # type: ignore[no-untyped-call]
        # Keys and values that come by head have had theirs.
        fresh = zip(parts, biases, (queries, keys, values), strict=True)
        parts = [part + own.reshape(num_heads, 1, -1) * (given.ndim == 3) for part, own, given in fresh]
    if mask is not None:
        count = parts[1].shape[2] + (0 if past_keys is None else past_keys.shape[2])
        hidden = mask_filter_value * ~_seen(mask, len(queries), count)
        score_bias = hidden if score_bias is None else score_bias + hidden
    options: dict[str, Any] = {"is_causal": unidirectional, "scale": scale or None}
    mixed, *present = attention(parts[0], parts[1], parts[2], score_bias, past_keys, past_values, **options)
    return mixed.transpose(1, 2).flatten(2), *present


def _seen(mask: Tensor, batch: int, keys: int) -> Tensor:
    """[batch, 1, queries or 1, keys], from a mask of ones, or from where the real keys end and then begin."""
    if mask.ndim > 1:
        return mask.reshape(batch, 1, -1, keys) > 0
    places, bounds = torch.arange(keys, device=mask.device), mask.reshape(-1, 1, 1, 1)
    return (places < bounds[:batch]) & (places >= (bounds[batch:] if len(mask) == 2 * batch else 0))


@operator("com.microsoft.Attention")
def projecting_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = MASKED,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
    output_count: int,
) -> tuple[Tensor, ...]:
    queries, keys, values = torch.split(x @ weight, list(qkv_hidden_sizes) or weight.shape[1] // 3, -1)
    mixed, *present = multi_head_attention(
        *(queries, keys, values, bias, mask, score_bias),
        *(() if past is None else past),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    return (mixed, torch.stack(present)) if output_count > 1 else (mixed,)


@operator("com.microsoft.GroupQueryAttention", decides=True)
def group_query_attention(
    queries: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    past_keys: Tensor | None,
    past_values: Tensor | None,
    last_places: Tensor,
    total: Tensor,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    positions: Tensor | None = None,
    score_bias: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    softcap: float = 0.0,
) -> tuple[Tensor, ...]:
    if int(total) != queries.shape[1]:
        raise NotImplementedError("only whole prompts are translated, with nothing in the cache")
    if keys is None or values is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        queries, keys, values = torch.split(by_head(queries, sum(counts)), counts, 1)
    queries, keys, values = by_head(queries, num_heads), by_head(keys, kv_num_heads), by_head(values, kv_num_heads)
    if do_rotary and cosines is not None and sines is not None:
        start = total.new_zeros(1) if positions is None else positions
        queries, keys = (
            rotate_at(each, start, cosines, sines, interleaved=rotary_interleaved) for each in (queries, keys)
        )
    # Padding comes last, so no real token sees it.
    options: dict[str, Any] = {"is_causal": 1, "scale": scale or None, "softcap": softcap}
    mixed, *present = attention(
        queries, keys, values, score_bias, left_window_size=max(local_window_size - 1, -1), **options
    )
    return mixed.transpose(1, 2).flatten(2), *present
