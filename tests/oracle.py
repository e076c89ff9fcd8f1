"""The exact answers, in NumPy's float64. Nothing here shares code with jaxlp or JAX.

The functions also take complex numbers, which is how `directional` differentiates them.
"""

import itertools

import numpy as np


def f64(value):
    value = np.asarray(value)
    return value if value.dtype == np.complex128 else value.astype(np.float64)


def directional(function, x, tangent):
    """The complex-step derivative: exact to rounding, since nothing is subtracted."""
    step = 1e-40
    return np.imag(function(f64(x) + 1j * step * f64(tangent))) / step


def embedding(table, ids, padding_idx=None):
    table, ids = f64(table), np.asarray(ids, np.int64)
    rows = np.full((*ids.shape, table.shape[1]), np.nan)
    rows[ids == padding_idx] = 0
    inside = (ids >= 0) & (ids < len(table))
    rows[inside] = table[ids[inside]]
    return rows


def embedding_tangent(tangent, ids, padding_idx=None):
    rows = np.nan_to_num(embedding(tangent, ids))
    rows[np.asarray(ids) == padding_idx] = 0
    return rows


def embedding_gradient(cotangent, ids, rows, padding_idx=None):
    cotangent, ids = f64(cotangent), np.asarray(ids, np.int64)
    counted = (ids >= 0) & (ids < rows) & (ids != padding_idx)
    gradient = np.zeros((rows, cotangent.shape[-1]))
    np.add.at(gradient, ids[counted], cotangent[counted])
    return gradient


class CrossEntropy:
    """The loss of `logits`, whose labels are valid or ignored, with its parts and its gradient."""

    def __init__(
        self,
        logits,
        labels,
        *,
        reduction="mean",
        ignore_index=-100,
        weights=1.0,
        class_weights=None,
        label_smoothing=0.0,
        z_loss=0.0,
        softcap=None,
        logit_scale=1.0,
        num_classes=None,
    ):
        logits, labels = f64(logits), np.asarray(labels, np.int64)
        classes = num_classes or logits.shape[-1]
        kept = labels != ignore_index
        if np.asarray(weights).dtype == bool:
            kept = kept & weights
        x = np.where(kept[..., None], logits[..., :classes], 0)
        masked = x.real == -np.inf
        z, slope = logit_scale * np.where(masked, 0, x), logit_scale
        if softcap is not None:
            z, slope = softcap * np.tanh(z / softcap), slope / np.cosh(z / softcap) ** 2
        shift = np.where(masked, -np.inf, z.real).max(-1, keepdims=True)
        terms = np.where(masked, 0, np.exp(np.where(masked, 0, z - shift)))
        log_sum = np.log(terms.sum(-1, keepdims=True))
        p, surprise, lse = terms / np.exp(log_sum), log_sum + (shift - z), log_sum + shift

        c = np.ones(classes) if class_weights is None else f64(class_weights)
        labels = np.where(kept, labels, 0)[..., None]
        onehot, c_label = np.arange(classes) == labels, c[labels]
        target = (1 - label_smoothing) * c_label * onehot + label_smoothing / classes * c
        weights = np.where(kept, f64(weights), 0)[..., None]
        if reduction == "mean":
            weights = weights / ((weights * c_label).sum() or np.inf)

        losses = (target * surprise).sum(-1, keepdims=True) + z_loss * c_label * lse**2
        losses = (weights * losses)[..., 0]
        self.loss = losses if reduction == "none" else losses.sum()
        self.nll = np.where(kept, (onehot * surprise).sum(-1), 0)
        self.lse = np.where(kept, lse[..., 0], 0)
        self.argmax = np.where(kept, np.where(masked, -np.inf, z.real).argmax(-1), -1)

        dz = p * (target.sum(-1, keepdims=True) + 2 * z_loss * c_label * lse) - target
        padding = np.zeros_like(logits[..., classes:])
        self._gradient = np.concatenate([np.where(masked, 0, weights * slope * dz), padding], -1)

    def gradient(self, cotangent=1.0):
        return self._gradient * f64(cotangent)[..., None]


class LinearCrossEntropy(CrossEntropy):
    """`head` is `[V, D]`. Products round it to `hidden`'s dtype, unless the inputs are complex."""

    def __init__(self, hidden, head, bias, labels, **options):
        if not np.iscomplexobj(hidden):
            head = np.asarray(head).astype(hidden.dtype)
        self._hidden, self._head = f64(hidden), f64(head)
        super().__init__(self._hidden @ self._head.T + f64(bias), labels, **options)

    def gradients(self, cotangent=1.0):
        d_logits = self.gradient(cotangent)
        flat = d_logits.reshape(-1, len(self._head))
        return (
            d_logits @ self._head,
            flat.T @ self._hidden.reshape(len(flat), -1 if len(flat) else self._head.shape[1]),
            flat.sum(0),
        )


def bounds_of(ids, offsets):
    """Each bag's first slot and the one after its last, among the flat ids."""
    if offsets is None:
        offsets = np.arange(np.prod(ids.shape[:-1], dtype=int) + 1) * ids.shape[-1]
    lists = np.reshape(offsets, (-1, np.shape(offsets)[-1]))
    return [p for i, row in enumerate(lists) for p in itertools.pairwise(row + i * ids.shape[-1])]


class Bags:
    """Pools `ids[begin:end]` for each pair of `bounds`. Ids are valid or padding."""

    def __init__(
        self,
        table,
        ids,
        bounds,
        weights=None,
        *,
        mode="sum",
        padding_idx=None,
        max_norm=None,
        scale_grad_by_freq=False,
    ):
        table, ids = f64(table), np.asarray(ids).ravel()
        weights = np.ones(len(ids)) if weights is None else f64(weights).ravel()
        slots = [np.arange(*pair)[ids[slice(*pair)] != padding_idx] for pair in bounds]
        counts = np.bincount(ids[np.concatenate([np.zeros(0, int), *slots])], minlength=len(table))
        self._shapes, self._bags, pooled = (table.shape, weights.shape), [], []
        for bag in slots:
            rows, shares = table[ids[bag]], weights[bag, None]
            norms = np.sqrt((rows**2).sum(-1, keepdims=True))
            clipped = norms.real > (max_norm or np.inf)
            scales = np.where(clipped, (max_norm or 1) / np.where(clipped, norms, 1), 1)
            rows = rows * scales
            divisors = {"mean": shares.sum(), "sqrtn": np.sqrt((shares**2).sum())}
            total = divisors.get(mode, 1) or np.inf
            if mode == "max" and len(bag):
                shares = np.arange(len(bag))[:, None] == rows.real.argmax(0)
            pooled.append((shares * rows).sum(0) / total)
            radial = np.where(clipped, rows / (max_norm or 1), 0)
            factors = scales / (counts[ids[bag], None] if scale_grad_by_freq else 1)
            d_total = shares / total if mode == "sqrtn" else mode == "mean"
            centred = rows - pooled[-1] * d_total
            self._bags.append((bag, ids[bag], shares / total, radial, factors, centred / total))
        self.pooled = np.reshape(pooled, (len(bounds), table.shape[1]))

    def gradients(self, cotangent):
        """Of the table and of the flat weights."""
        d_table, d_weights = (np.zeros(shape, self.pooled.dtype) for shape in self._shapes)
        cotangents = f64(cotangent).reshape(self.pooled.shape)
        for c, (bag, ids, shares, radial, factors, per_weight) in zip(
            cotangents, self._bags, strict=True
        ):
            d_rows = shares * c
            np.add.at(
                d_table, ids, factors * (d_rows - radial * (radial * d_rows).sum(-1, keepdims=True))
            )
            d_weights[bag] = per_weight @ c
        return d_table, d_weights
