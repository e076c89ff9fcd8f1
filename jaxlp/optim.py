"""The optimizers that a `jaxlp.TableSet` fuses into its update."""

from jaxlp._rows.optimizers import Optimizer, adagrad, adam, sgd

__all__ = ["Optimizer", "adagrad", "adam", "sgd"]
