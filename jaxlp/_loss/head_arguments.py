"""Checks the arrays of a head."""

import dataclasses

from jax import Array

from jaxlp._core import arguments
from jaxlp._core.arguments import Data
from jaxlp._core.types import F32, F64
from jaxlp._loss.head.head import LowRank
from jaxlp._rows.quantized import Matrices, Quantized, check_matrix


def check_head_matrix(head: Data | Quantized) -> Matrices:
    shape = getattr(head, "shape", ())
    if len(shape) > 2:
        raise ValueError(
            f"head must be a matrix; got shape {shape}. A model under vmap returns a copy "
            "of its head for each example. Map only the hidden states, and then make the Logits."
        )
    matrix = check_matrix("head", head)
    if isinstance(matrix, Quantized) and matrix.dtype == F64:  # It stands for f32 all the same.
        return dataclasses.replace(matrix, scales=matrix.scales.astype(F32))
    return matrix


def check_head_arrays(
    hidden: Data, head: Data | Quantized, bias: Data | None, layout: str
) -> tuple[Array, Matrices, Array | None]:
    hidden = arguments.float_array("hidden", hidden)
    head = check_head_matrix(head)
    classes, depth = head.shape if layout == "vd" else head.shape[::-1]
    if classes == 0:
        raise ValueError(f"head must have at least one class; got shape {head.shape}")
    if hidden.shape[-1:] != (depth,):
        fits_transposed = hidden.shape[-1:] == (classes,)
        remedy = f". Did you mean layout={layout[::-1]!r}?" if fits_transposed else ""
        raise ValueError(
            f"hidden must have shape [..., {depth}] for a head of shape {head.shape} and "
            f"layout {layout!r}; got {hidden.shape}{remedy}"
        )
    if bias is None:
        return hidden, head, None
    bias = arguments.parameter("bias", bias)
    if bias.shape != (classes,):
        raise ValueError(f"bias must have shape ({classes},); got {bias.shape}")
    return hidden, head, bias


def check_low_rank(
    low_rank: tuple[Data, Data] | None, hidden: Array, head: Matrices, layout: str
) -> LowRank | None:
    if low_rank is None:
        return None
    if not isinstance(low_rank, tuple | list) or len(low_rank) != 2:
        raise TypeError(f"low_rank must be a pair (u, b) or None; got {type(low_rank).__name__}")
    u = arguments.float_array("u of low_rank", low_rank[0])
    b = arguments.matrix("b of low_rank", low_rank[1])
    if u.ndim != hidden.ndim or u.shape[:-1] != hidden.shape[:-1]:
        raise ValueError(
            f"u of low_rank must have the tokens' shape {hidden.shape[:-1]} and one more axis; "
            f"got {u.shape}. For LoRA, it is hidden @ a."
        )
    rank = u.shape[-1]
    shape = (head.shape[0], rank) if layout == "vd" else (rank, head.shape[1])
    if b.shape != shape:
        raise ValueError(
            f"b of low_rank must have shape {shape} in layout {layout!r}; got {b.shape}"
        )
    return LowRank(u, b, b.dtype)
