"""How much work XLA's CPU compiler puts into the tests' programs.

Most tests spend their time compiling programs that run for microseconds. On jax 0.10, a program can
also choose XLA's older code generator, which takes half as long.
"""

import jax
from jax._src import compiler

_CAN_CHOOSE = jax.__version_info__ < (0, 11)
_NEWER_GENERATOR = "xla_cpu_use_fusion_emitters"
# Options for `compile`. The generator changes what XLA fuses, so a test of memory passes these.
AS_FOR_USERS = {_NEWER_GENERATOR: True} if _CAN_CHOOSE else {}

_usual_options = compiler.get_compile_options


def _with_older_generator(*arguments, env_options_overrides=None, **keywords):
    overrides = {_NEWER_GENERATOR: False} | (env_options_overrides or {})
    return _usual_options(*arguments, env_options_overrides=overrides, **keywords)


def set_quick(quick):
    jax.config.update("jax_disable_most_optimizations", quick)
    if _CAN_CHOOSE:
        # JAX has no setting for it, and XLA_FLAGS would hold for the whole process.
        compiler.get_compile_options = _with_older_generator if quick else _usual_options
