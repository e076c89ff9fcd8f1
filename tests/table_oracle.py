"""A `TableSet` in NumPy's float64, one bag at a time. Like oracle.py, it takes complex numbers."""

import json
import zlib

import numpy as np

from tests.oracle import f64, sound_bags


def bags_of(entry, mode):
    """The shape of a feature's bags, and each one's ids and weights, or None if it is unsound."""
    ids, offsets, weights = entry, None, None
    if hasattr(entry, "ids"):
        ids, offsets, weights = entry.ids, entry.offsets, entry.weights
    ids = np.asarray(ids, np.int64)
    weights = np.ones(ids.shape) if weights is None else f64(weights)
    if mode is None:
        ids, weights = ids[..., None], weights[..., None]
    *leading, slots = ids.shape
    bags = []
    for index in np.ndindex(*leading):
        bounds = [0, slots] if offsets is None else np.asarray(offsets)[index].tolist()
        for b, sound in enumerate(sound_bags(bounds, slots)):
            held = (*index, slice(bounds[b], bounds[b + 1]))
            bags.append((ids[held], weights[held]) if sound else None)
    return (*leading, *([] if offsets is None else [np.shape(offsets)[-1] - 1])), bags


def terms_of(bag, mode):
    """A sound bag's ids without the padding, and the factor of each."""
    ids, weights = bag
    ids, weights = ids[ids != -1], weights[ids != -1]
    divisor = {"mean": weights.sum(), "sqrtn": np.sqrt((weights**2).sum())}.get(mode, 1)
    return ids, weights / (divisor or np.inf)


class Tables:
    """Weights have the range of the given arrays' dtype, and moments that of f32."""

    def __init__(self, arrays, features, optimizer="sgd", learning_rate=0.0, **options):
        initial = options.pop("initial_accumulator_value", 0)
        self.dtypes = {name: np.asarray(array).dtype for name, array in arrays.items()}
        self.arrays = {name: f64(array) for name, array in arrays.items()}
        self.features = features
        self.optimizer = optimizer
        self.rate = learning_rate if callable(learning_rate) else lambda _: learning_rate
        defaults = {"b1": 0.9, "b2": 0.999, "eps": 1e-8, "row_wise": False, "weight_decay": 0}
        self.options = defaults | options
        self.first = {name: np.zeros(array.shape) for name, array in self.arrays.items()}
        # Row-wise, the columns are equal.
        self.second = {name: zeros + initial for name, zeros in self.first.items()}
        self.steps = 0

    def lookup(self, batch):
        pooled = {}
        for feature, entry in batch.items():
            name, mode = self.features[feature]
            table, (shape, bags) = self.arrays[name], bags_of(entry, mode)
            rows = []
            for bag in bags:
                ids, factors = ([-2], None) if bag is None else terms_of(bag, mode)
                valid = np.all((np.array(ids) >= 0) & (np.array(ids) < len(table)))
                rows.append(factors @ table[ids] if valid else np.full(table.shape[1], np.nan))
            pooled[feature] = np.reshape(rows, (*shape, table.shape[1]))
        return pooled

    def row_gradients(self, batch, gradients):
        """For each table, a dictionary from the rows that the batch names to their gradients."""
        sums = {name: {} for name in self.arrays}
        for feature, entry in batch.items():
            name, mode = self.features[feature]
            rows, width = self.arrays[name].shape
            _, bags = bags_of(entry, mode)
            for bag, gradient in zip(bags, f64(gradients[feature]).reshape(-1, width), strict=True):
                for row, factor in [] if bag is None else zip(*terms_of(bag, mode), strict=True):
                    if 0 <= row < rows:
                        sums[name][row] = sums[name].get(row, 0) + factor * gradient
        return sums

    def gradient_norm(self, batch, gradients):
        tables = self.row_gradients(batch, gradients).values()
        return np.sqrt(sum((row**2).sum() for rows in tables for row in rows.values()))

    def update(self, batch, gradients):
        for name, of_row in self.row_gradients(batch, gradients).items():
            rows = [list(part[name]) for part in (self.arrays, self.first, self.second)]
            weights, first, second = rows
            for i, g in of_row.items():
                old = weights[i], first[i], second[i]
                weights[i], first[i], second[i] = self._stepped_if_finite(name, old, g)
            for part, stepped in zip((self.arrays, self.first, self.second), rows, strict=True):
                part[name] = np.reshape(stepped, part[name].shape)
        self.steps += 1
        return self.arrays

    def _stepped_if_finite(self, name, old, g):
        with np.errstate(all="ignore"):
            w, m, s = new = self._stepped(*old, g)
            stored = g, w.real.astype(self.dtypes[name]), np.float32(m.real), np.float32(s.real)
            moves = np.all([np.isfinite(x) for x in stored], 0)
        moves = moves.all() if self.options["row_wise"] else moves
        return [np.where(moves, *pair) for pair in zip(new, old, strict=True)]

    def _stepped(self, w, m, s, g):
        b1, b2, eps, row_wise, weight_decay = self.options.values()
        squares = np.full(g.shape, np.mean(g**2)) if row_wise else g**2
        u = g
        if self.optimizer == "adagrad":
            s = s + squares
            u = g / (np.sqrt(s) + eps)
        if self.optimizer == "adam":
            t = self.steps + 1
            m = b1 * m + (1 - b1) * g
            s = b2 * s + (1 - b2) * squares
            u = m / (1 - b1**t) / (np.sqrt(s / (1 - b2**t)) + eps)
        return w - self.rate(self.steps) * (u + weight_decay * w), m, s


def as_stored(arrays):
    """The matrix that docs/recommenders.md describes, for tables of one width."""
    joined = np.concatenate([arrays[name] for name in sorted(arrays)])
    stored = np.zeros((max(-(-len(joined) // 1536), 1) * 1536, *joined.shape[1:]), joined.dtype)
    for g, row in enumerate(joined):
        stored[g % 64 * (len(stored) // 64) + g // 64] = row
    return stored


def from_stored(matrix, rows):
    """The reverse, for tables with these counts of rows."""
    matrix, names = np.asarray(matrix), sorted(rows)
    g = np.arange(sum(rows.values()))
    joined = matrix[g % 64 * (len(matrix) // 64) + g // 64]
    return dict(zip(names, np.split(joined, np.cumsum([rows[n] for n in names])), strict=False))


def group_name(width, rows):
    return f"width{width}_{zlib.crc32(json.dumps(sorted(rows.items())).encode()):08x}"
