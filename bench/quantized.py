"""Heads and tables in 8 and 4 bits, beside PyTorch's packed kernels and jaxlp on bf16."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch

import jaxlp
from bench import workload
from bench.linear_in_jax import GPT2_HEAD, f32_logits
from bench.published import IN_BF16
from bench.workload import DEVICE, Function, Suite, Workload

_DECODING_HEAD = 2048, 50257
_TABLE, _BAGS = (1_000_000, 128), (8192, 32)
_LARGEST_TORCH_GROUP = 256


@dataclasses.dataclass(frozen=True)
class _Matrix:
    """Codes in int8, whatever their type. Every peer's type for scales holds these exactly."""

    code: str
    codes: torch.Tensor
    scales: torch.Tensor

    @classmethod
    def drawn(cls, code: str, rows: int, width: int, block: int | None) -> "_Matrix":
        largest = 127 if code == "int8" else 7  # fp8 holds the latter exactly too.
        codes = workload.draw_ids("uniform", 2 * largest + 1, rows, width) - largest
        sizes = 32 + workload.draw_ids("uniform", 32, rows, width // (block or width))
        return cls(code, codes.to(torch.int8), sizes.float() * 2**-10 / (largest + 1))

    def dense(self, dtype: torch.dtype, rows: Any = slice(None)) -> torch.Tensor:
        scales = self.scales[rows].to(dtype)
        block = self.codes.shape[-1] // scales.shape[-1]
        return self.codes[rows].to(dtype) * scales.repeat_interleave(block, -1)

    def workload(self, first: torch.Tensor, **fields: Any) -> Workload:
        """JAX's functions take `first`, the `Quantized`, and the same matrix in bf16."""

        def for_jax(first: Any, codes: Any, scales: Any, dense: Any) -> list[Any]:
            return [first, jaxlp.Quantized(codes.astype(self.code), scales), dense]

        held = self.codes.nbytes // (2 if self.code == "int4" else 1) + self.scales.nbytes
        inputs = [first, self.codes, self.scales, self.dense(torch.bfloat16)]
        return Workload(inputs, **{"least_bytes": held, **fields}, for_jax=for_jax)


def _in_jax(ours: Function, plain: Function) -> dict[str, Function]:
    return {
        "jaxlp": lambda first, quantized, _: ours(first, quantized),
        IN_BF16: lambda first, _, dense: ours(first, dense),
        "JAX": lambda first, quantized, _: plain(first, quantized),
    }


def _plain_logits(hidden: jax.Array, head: jaxlp.Quantized) -> jax.Array:
    if head.scales.shape[1] == 1:
        return f32_logits(hidden, head.values.astype(hidden.dtype)) * head.scales.T
    return f32_logits(hidden, head.dense(hidden.dtype))


def _packed_int8_product(head: _Matrix) -> Function:
    scales = head.scales[:, 0].bfloat16()
    return lambda hidden, codes, *_: torch.ops.aten._weight_int8pack_mm(hidden, codes, scales)


def _packed_int4_product(head: _Matrix) -> Function:
    """It stands for `(code - 8) * scale + zero`, and takes multiples of 16 classes."""
    classes, depth = head.codes.shape
    group = min(depth // head.scales.shape[1], _LARGEST_TORCH_GROUP)

    @functools.cache
    def packed() -> tuple[torch.Tensor, torch.Tensor]:
        pad = functools.partial(torch.nn.functional.pad, pad=(0, 0, 0, -classes % 16))
        codes = pad(head.codes.int() + 8)
        scales = pad(head.scales).repeat_interleave(depth // group // head.scales.shape[1], 1).T
        with_zeros = torch.stack([scales, torch.zeros_like(scales)], -1).bfloat16().contiguous()
        if DEVICE == "cpu":
            return torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1), with_zeros
        pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8)
        return torch.ops.aten._convert_weight_to_int4pack(pairs, 8), with_zeros

    def product(hidden: torch.Tensor, *_: Any) -> torch.Tensor:
        aten = torch.ops.aten
        multiply = aten._weight_int4pack_mm_for_cpu if DEVICE == "cpu" else aten._weight_int4pack_mm
        codes, scales = packed()
        return multiply(hidden, codes, group, scales)[:, :classes]

    return product


def _logits(code: str, block: int | None, tokens: int, depth: int, classes: int) -> Workload:
    head, hidden = _Matrix.drawn(code, classes, depth, block), workload.normal(tokens, depth)
    packed = {"int8": _packed_int8_product, "int4": _packed_int4_product}
    return head.workload(
        hidden,
        exact=hidden.double() @ head.dense(torch.float64).T,
        in_jax=_in_jax(lambda *arrays: jaxlp.Logits(*arrays).dense(), _plain_logits),
        in_torch={"PyTorch": packed[code](head)} if code in packed else {},
    )


def _frozen_loss(code: str, block: int | None, tokens: int, depth: int, classes: int) -> Workload:
    """With the gradient of the hidden states. Every label is 0."""
    head, hidden = _Matrix.drawn(code, classes, depth, block), workload.normal(tokens, depth)

    def ours(hidden: jax.Array, head: Any) -> jax.Array:
        return jaxlp.linear_cross_entropy(hidden, head, jnp.zeros(tokens, jnp.int32))

    def plain(hidden: jax.Array, head: jaxlp.Quantized) -> jax.Array:
        return -jax.nn.log_softmax(_plain_logits(hidden, head))[:, 0].mean()

    def loss(hidden: torch.Tensor, *_: Any, dtype: torch.dtype) -> torch.Tensor:
        return -(hidden.to(dtype) @ head.dense(dtype).T).log_softmax(-1)[:, 0].mean()

    def in_torch(dtype: torch.dtype) -> Function:
        return workload.with_gradients(functools.partial(loss, dtype=dtype))

    return head.workload(
        hidden,
        exact=in_torch(torch.float64)(hidden.double())[1],
        in_jax=_in_jax(jax.value_and_grad(ours), jax.value_and_grad(plain)),
        in_torch={"PyTorch": in_torch(torch.float32 if DEVICE == "cpu" else torch.bfloat16)},
        flops=2 * 2 * tokens * depth * classes,
    )


def _packed_bags(table: _Matrix, ids: torch.Tensor) -> Function:
    """A row is its codes without their signs, and then a scale and a bias."""
    codes, operations = table.codes.int(), torch.ops.quantized
    if table.code == "int8":
        offset, dtype, pool = 128, torch.float32, operations.embedding_bag_byte_rowwise_offsets
        stored = codes + offset
    else:
        offset, dtype, pool = 8, torch.float16, operations.embedding_bag_4bit_rowwise_offsets
        stored = (codes[:, ::2] + offset) | (codes[:, 1::2] + offset) << 4
    numbers = torch.cat([table.scales, -offset * table.scales], 1).to(dtype).view(torch.uint8)
    rows = torch.cat([stored.to(torch.uint8), numbers], 1)
    flat = ids.ravel().int()
    offsets = torch.arange(0, ids.numel(), ids.shape[1], dtype=torch.int32, device=DEVICE)
    return lambda *_: pool(rows, flat, offsets)


def _bags(code: str) -> Workload:
    table = _Matrix.drawn(code, *_TABLE, block=None)
    ids = workload.draw_ids("uniform", _TABLE[0], *_BAGS)

    def plain(ids: jax.Array, table: jaxlp.Quantized) -> jax.Array:
        return (table.values[ids].astype(jnp.float32) * table.scales[ids]).sum(-2)

    row_bytes = _TABLE[1] // (2 if code == "int4" else 1) + 4
    return table.workload(
        ids,
        least_bytes=len(ids.unique()) * row_bytes + len(ids) * _TABLE[1] * 4,
        exact=table.dense(torch.float64, ids[:64]).sum(-2),
        in_jax=_in_jax(lambda ids, table: jaxlp.embedding_bag(table, ids), plain),
        in_torch={"PyTorch": _packed_bags(table, ids)},
    )


def suite() -> Suite:
    many = 1024 if DEVICE == "cpu" else 8192
    heads = (
        ("logits", _logits, "int8", None, (1, *_DECODING_HEAD)),
        ("logits", _logits, "int4", None, (1, *_DECODING_HEAD)),
        ("logits", _logits, "int4", 128, (1, *_DECODING_HEAD)),
        ("logits", _logits, "float8_e4m3fn", None, (1, *_DECODING_HEAD)),
        ("logits", _logits, "int8", None, (8, *_DECODING_HEAD)),
        ("loss and gradient", _frozen_loss, "int8", None, (many, *GPT2_HEAD)),
    )
    rows: Suite = {}
    for job, build, code, block, sizes in heads:
        form = f"{code} in blocks of {block}" if block else code
        name = "quantized {}, {}, {} x {} x {}".format(job, form, *sizes)
        rows[name] = functools.partial(build, code, block, *sizes)
    for code in ("int8", "int4"):
        name = "quantized bags, {}, {} x {} uniform ids, {} x {}".format(code, *_BAGS, *_TABLE)
        rows[name] = functools.partial(_bags, code)
    return rows
