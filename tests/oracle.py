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


def flat_gradient(function, x):
    steps = np.eye(np.size(x)).reshape(-1, *np.shape(x))
    return np.array([directional(function, x, step) for step in steps])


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


class Softmax:
    """Of each row of `logits` that is `kept`. A masked class has `p` and `log_p` of 0."""

    def __init__(
        self, logits, kept=True, *, softcap=None, logit_scale=1.0, num_classes=None, temperature=1.0
    ):
        logits = f64(logits)
        self.classes = num_classes or logits.shape[-1]
        self._padding = logits.shape[-1] - self.classes
        self.kept = np.broadcast_to(kept, logits.shape[:-1])
        x = np.where(self.kept[..., None], logits[..., : self.classes], 0)
        self.masked = x.real == -np.inf
        z, slope = logit_scale * np.where(self.masked, 0, x), logit_scale
        if softcap is not None:
            z, slope = softcap * np.tanh(z / softcap), slope / np.cosh(z / softcap) ** 2
        self._temperature = np.where(self.kept, f64(temperature), 1)[..., None]
        self._z, self._slope = z / self._temperature, slope / self._temperature

        self.order = np.where(self.masked, -np.inf, self._z.real)
        shift = self.order.max(-1, keepdims=True)
        below = np.where(self.masked, 0, self._z - shift)
        at_top = np.arange(self.classes) == self.order.argmax(-1)[..., None]
        terms = np.where(self.masked, 0, np.exp(below))
        log_sum = np.log1p((terms - at_top).sum(-1, keepdims=True))
        self.p = terms / np.exp(log_sum)
        self.log_p = np.where(self.masked, 0, below - log_sum)
        self.lse = np.where(self.kept, (log_sum + shift)[..., 0], 0)
        self.entropy = np.where(self.kept, -(self.p * self.log_p).sum(-1), 0)

    def of_logits(self, dz):
        """From the gradient of `z`."""
        gradient = np.where(self.masked | ~self.kept[..., None], 0, self._slope * dz)
        return np.pad(gradient, [(0, 0)] * (dz.ndim - 1) + [(0, self._padding)])

    def of_temperature(self, dz):
        return np.where(self.kept, -(dz * self._z / self._temperature).sum(-1), 0)


class CrossEntropy:
    """The loss of `logits`, with its parts and its gradient. Labels are valid, ignored or soft."""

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
        mask=True,
        **shaping,
    ):
        soft = np.ndim(labels) == np.ndim(logits)
        kept = _kept(mask, weights) & (soft or np.asarray(labels, np.int64) != ignore_index)
        self.softmax = softmax = Softmax(logits, kept, **shaping)
        kept, classes, lse = softmax.kept, softmax.classes, softmax.lse[..., None]
        c = np.ones(classes) if class_weights is None else f64(class_weights)
        if soft:
            q = np.where(kept[..., None], f64(labels)[..., :classes], 0)
        else:
            q = np.arange(classes) == np.where(kept, np.asarray(labels, np.int64), 0)[..., None]
        c_label = (c * q).sum(-1, keepdims=True)
        target = (1 - label_smoothing) * c * q + label_smoothing / classes * c
        weights = _weights(weights, kept, reduction, 1 if soft else c_label[..., 0])[..., None]

        losses = -(target * softmax.log_p).sum(-1, keepdims=True) + z_loss * c_label * lse**2
        losses = (weights * losses)[..., 0]
        self.loss = losses if reduction == "none" else losses.sum()
        self.nll = np.where(kept, -(q * softmax.log_p).sum(-1), 0)
        self.lse, self.entropy = softmax.lse, softmax.entropy
        self.argmax = np.where(kept, softmax.order.argmax(-1), -1)

        mass = target.sum(-1, keepdims=True) + 2 * z_loss * c_label * lse
        self._gradient = softmax.of_logits(weights * (softmax.p * mass - target))
        self.target_gradient = (
            weights * c * (z_loss * lse**2 - (1 - label_smoothing) * softmax.log_p)
        )

    def gradient(self, cotangent=1.0):
        return self._gradient * f64(cotangent)[..., None]


def _kept(mask, weights):
    return (np.asarray(mask) != 0) & (weights if np.asarray(weights).dtype == bool else True)


def _weights(weights, kept, reduction, shares=1):
    weights = np.where(kept, f64(weights), 0)
    sizes = np.where(weights.real < 0, -weights, weights)
    return weights / ((sizes * shares).sum() or np.inf) if reduction == "mean" else weights


class LogProbs:
    """`ids` is `[..., M]`, and each is a class or -100."""

    def __init__(self, logits, ids, mask=True, **shaping):
        kept = (np.asarray(mask) != 0) & (ids != -100).any(-1)
        self.softmax = Softmax(logits, kept, **shaping)
        self._asked = (ids != -100) & kept[..., None]
        self._ids = np.where(self._asked, ids, 0)
        log_p = np.where(self.softmax.masked, -np.inf, self.softmax.log_p)
        self.values = np.where(self._asked, np.take_along_axis(log_p, self._ids, -1), 0)
        self.entropy, self.lse = self.softmax.entropy, self.softmax.lse

    def of_z(self, d_values, d_entropy, d_lse):
        p, d_values = self.softmax.p, np.where(self._asked, f64(d_values), 0)
        dz = p * (f64(d_lse) - d_values.sum(-1))[..., None]
        dz -= p * (self.softmax.log_p + self.entropy[..., None]) * f64(d_entropy)[..., None]
        np.add.at(dz, (*np.indices(self._ids.shape)[:-1], self._ids), d_values)
        return dz


class Divergence:
    """Of two `Softmax`es whose result is finite, with the gradients of their `z`."""

    def __init__(self, student, teacher, beta=0.0, reduction="mean", weights=1.0):
        s, t, log_s, log_t = student.p, teacher.p, student.log_p, teacher.log_p
        if beta == 0:
            terms, pulls = t * (log_t - log_s), (-t, t * (log_t - log_s))
        elif beta == 1:
            terms, pulls = s * (log_s - log_t), (s * (log_s - log_t), -s)
        else:
            log_m = np.log(np.where(student.masked & teacher.masked, 1, beta * t + (1 - beta) * s))
            pulls = (1 - beta) * s * (log_s - log_m), beta * t * (log_t - log_m)
            terms = sum(pulls)
        weights = _weights(weights, student.kept, reduction)
        losses = weights * terms.sum(-1)
        self.loss = losses if reduction == "none" else losses.sum()
        self.of_z = [
            weights[..., None] * (pull - p * pull.sum(-1, keepdims=True))
            for pull, p in zip(pulls, (s, t), strict=True)
        ]


def fisher_product(logits, tangent, *, reduction="mean", weights=1.0, mask=True, **shaping):
    """For an array of logits."""
    softmax = Softmax(logits, _kept(mask, weights), **shaping)
    moving = softmax.kept[..., None] & ~softmax.masked
    dz = softmax._slope * np.where(moving, f64(tangent)[..., : softmax.classes], 0)
    # Measured from the likeliest class, so that a confident row keeps its digits.
    dz = dz - np.take_along_axis(dz, softmax.order.argmax(-1)[..., None], -1)
    c = softmax.p * (dz - (softmax.p * dz).sum(-1, keepdims=True))
    return softmax.of_logits(_weights(weights, softmax.kept, reduction)[..., None] * c)


def linear_fisher_product(point, tangent, **options):
    """Each of the two is `(hidden, head, bias)`, with a `[V, D]` head."""
    (hidden, head, bias), (d_hidden, d_head, d_bias) = (map(f64, x) for x in (point, tangent))
    d_logits = d_hidden @ head.T + hidden @ d_head.T + d_bias
    c = fisher_product(hidden @ head.T + bias, d_logits, **options)
    return c @ head, c.T @ hidden, c.sum(0)


def top_k(logits, k, **shaping):
    softmax = Softmax(logits, **shaping)
    ids = np.argsort(-softmax.order, kind="stable")[..., :k]
    return LogProbs(logits, ids, **shaping).values, ids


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


def sound_bags(offsets, slots):
    """Whether each bag of one list lies among its slots, and after all earlier offsets that do."""
    sound, furthest = [], 0
    for begin, end in itertools.pairwise(offsets):
        sound.append(furthest <= begin <= end <= slots)
        furthest = max(furthest, begin) if begin <= slots else furthest
    return np.array(sound)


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
