"""The formulas that several checks share, in NumPy and float64. They use no part of jaxlp."""

import numpy as np


def f64(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    below_max = f64(logits) - f64(logits).max(-1, keepdims=True)
    return below_max - np.log(np.exp(below_max).sum(-1, keepdims=True))


def softmax(logits: np.ndarray) -> np.ndarray:
    return np.exp(log_softmax(logits))


def at_labels(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.take_along_axis(rows, labels[..., None], axis=-1)[..., 0]


def one_hot(labels: np.ndarray, classes: int) -> np.ndarray:
    return f64(labels[..., None] == np.arange(classes))


def losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return -at_labels(log_softmax(logits), labels)


def loss_gradient(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Of the sum of `losses`."""
    return softmax(logits) - one_hot(labels, logits.shape[-1])


def added(table: np.ndarray, ids: np.ndarray, updates: np.ndarray) -> np.ndarray:
    sums = f64(table)
    np.add.at(sums, ids, f64(updates))
    return sums


def summed(shape: tuple[int, ...], ids: np.ndarray, updates: np.ndarray) -> np.ndarray:
    return added(np.zeros(shape), ids, updates)
