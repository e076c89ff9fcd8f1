"""Functions of logits, or of the head that makes them."""

from jaxlp._loss.cross_entropy import cross_entropy
from jaxlp._loss.divergence import divergence
from jaxlp._loss.linear_cross_entropy import linear_cross_entropy
from jaxlp._loss.log_probs import log_probs
from jaxlp._loss.logits import Logits
from jaxlp._loss.results import Aux, LogProbs
from jaxlp._loss.top_k import top_k

__all__ = [
    "Aux",
    "LogProbs",
    "Logits",
    "cross_entropy",
    "divergence",
    "linear_cross_entropy",
    "log_probs",
    "top_k",
]
