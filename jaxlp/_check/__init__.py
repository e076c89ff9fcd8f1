"""The checks of `python -m jaxlp`: small programs that reach each custom call, against float64."""

from jaxlp._check import generating, loss, quantized, released, rows, slices

CHECKS = (
    *loss.CHECKS,
    *generating.CHECKS,
    *released.CHECKS,
    *rows.CHECKS,
    *quantized.CHECKS,
    *slices.CHECKS,
)
