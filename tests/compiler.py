"""How much work XLA's CPU compiler puts into the tests' programs.

Most tests spend their time compiling programs that run for microseconds. Before jax 0.12, XLA also
has an older code generator, which takes half as long.
"""

import jax
from jax._src import compiler

_HAS_TWO_GENERATORS = jax.__version_info__ < (0, 12)
_NEWER_GENERATOR = "xla_cpu_use_fusion_emitters"
# Options for `compile`. The generator changes what XLA fuses, so a test of memory passes these.
AS_FOR_USERS = {_NEWER_GENERATOR: True} if _HAS_TWO_GENERATORS else {}

_usual_options = compiler.get_compile_options


def _with_older_generator(*arguments, env_options_overrides=None, **keywords):
    overrides = {_NEWER_GENERATOR: False} | (env_options_overrides or {})
    return _usual_options(*arguments, env_options_overrides=overrides, **keywords)


def set_quick(quick):
    jax.config.update("jax_disable_most_optimizations", quick)
    if _HAS_TWO_GENERATORS:
        # JAX has no setting for it, and XLA_FLAGS would hold for the whole process.
        compiler.get_compile_options = _with_older_generator if quick else _usual_options
