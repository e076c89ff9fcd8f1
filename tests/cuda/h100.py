"""Compiles for H100s with XLA's real CUDA plugin and no GPU."""

import functools
import importlib.util
import pathlib

import jax
from absl.testing import absltest
from jax.experimental import topologies

from tests import support


@functools.cache
def devices():
    config = pathlib.Path(__file__).with_name("h100.txtpb").read_text()
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=config, topology="1x1x8"
    ).devices


def compiled_for_h100(function, *types, **options):
    sharding = jax.sharding.make_single_device_sharding(devices()[0])
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), types)
    return jax.jit(function, **options).lower(*types).compile()


@absltest.skipUnless(importlib.util.find_spec("jax_cuda13_plugin"), "needs jax-cuda13-plugin")
class H100TestCase(support.TestCase):
    optimized = True

    def setUp(self):
        super().setUp()
        # Without a card, what the persistent cache holds cannot be loaded again.
        self.enterContext(support.compilation_cache_in(None))
