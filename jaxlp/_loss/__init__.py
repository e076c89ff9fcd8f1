"""The cross-entropy loss, of logits or of the head that makes them."""

from jaxlp._loss.cross_entropy import cross_entropy
from jaxlp._loss.formula import Aux
from jaxlp._loss.linear_cross_entropy import linear_cross_entropy

__all__ = ["Aux", "cross_entropy", "linear_cross_entropy"]
