"""The scratch of programs with a quantized head or table."""

import functools

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from jaxlp._core import backends
from tests import quantized_oracle, support
from tests.compiler import AS_FOR_USERS
from tests.quantized_oracle import FLOAT8, INT4, INT8
from tests.support import BF16, F32

MIB = 2**20


def head_type(code, layout, classes, depth, blocks):
    shapes = [(classes, depth), (classes, blocks)]
    values, scales = shapes if layout == "vd" else (shape[::-1] for shape in shapes)
    return jaxlp.Quantized(jax.ShapeDtypeStruct(values, code), jax.ShapeDtypeStruct(scales, F32))


def lora_gradients(hidden, a, b, head, labels):
    def loss(hidden, a, b):
        logits = jaxlp.Logits(hidden, head, low_rank=(hidden @ a.astype(hidden.dtype), b))
        return jaxlp.cross_entropy(logits, labels)

    return jax.value_and_grad(loss, (0, 1, 2))(hidden, a, b)


def decode(hidden, head, layout):
    def step(hidden, key):
        logits = jaxlp.Logits(hidden, head, layout=layout)
        ids = jaxlp.sample(key, logits, top_p=0.9).ids + jaxlp.top_k(logits, 1)[1][:, 0]
        rows = jaxlp.embedding(head, ids, dtype=BF16) if layout == "vd" else hidden
        return rows + logits.take(ids[:, None]).astype(BF16), ids

    return jax.lax.scan(step, hidden, jax.random.split(jax.random.key(0), 5))


class QuantizedCostsTest(support.TestCase):
    def scratch(self, products, function, *types):
        with absltest.mock.patch.object(backends, "cpu_products", products):
            # A new function, so that jit traces it under this patch.
            compiled = jax.jit(functools.partial(function)).lower(*types).compile(AS_FOR_USERS)
        return compiled.memory_analysis().temp_size_in_bytes / MIB

    @parameterized.parameters(("jaxlp", INT8), ("jaxlp", INT4), ("xla", INT8))
    def test_lora(self, products, code):
        shapes = ((8192, 2048), BF16), ((2048, 16), F32), ((128256, 16), F32)
        types = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
        head, labels = (
            head_type(code, "vd", 128256, 2048, 1),
            jax.ShapeDtypeStruct((8192,), np.int32),
        )
        self.assertLessEqual(self.scratch(products, lora_gradients, *types, head, labels), 450)

    @parameterized.parameters(
        ("jaxlp", INT4, "vd", 1),
        ("jaxlp", FLOAT8, "dv", 1),
        ("jaxlp", INT4, "dv", 1),
        ("xla", INT4, "vd", 65),
        ("xla", FLOAT8, "dv", 65),
    )
    def test_decoding_holds_nothing_of_the_heads_size(self, products, code, layout, tokens):
        head = head_type(code, layout, 128256, 4096, 32)  # In int4 it takes 250 MiB.
        hidden = jax.ShapeDtypeStruct((tokens, 4096), BF16)
        scratch = self.scratch(products, functools.partial(decode, layout=layout), hidden, head)
        logits = tokens * 128256 * F32.itemsize / MIB
        self.assertLessEqual(scratch, 3 * logits + 24)

    def test_vmap_over_scales_alone_copies_no_codes(self):
        table = quantized_oracle.draw(self, (4000, 256), INT8, (4000, 1))
        ids, factors = self.integers((2, 3), 4000), F32.type([1, 2, 4])

        def run(values, scales):
            own = jaxlp.Quantized(values, scales)
            bags = jax.grad(lambda w: jaxlp.embedding_bag(own, ids, weights=w).sum())
            return jaxlp.embedding(own, ids), bags(np.ones(ids.shape, F32))

        arrays = table.values, factors[:, None, None] * table.scales
        compiled = jax.jit(jax.vmap(run, (None, 0))).lower(*arrays).compile(AS_FOR_USERS)
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, table.values.size)
        rows = factors[:, None, None, None] * quantized_oracle.exact(table)[ids]
        for found, exact in zip(compiled(*arrays), (rows, rows.sum(-1)), strict=True):
            self.assert_close(found, exact)


if __name__ == "__main__":
    absltest.main()
