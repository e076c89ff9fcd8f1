"""The launch plan's alternatives, as values of JAXLP_CUDA_PLAN. cc/loss/plan.h explains each."""

_SUMS = "^loss, 8192 x (32768|50257)$|^loss and tangent, 8192 x 50257$"
_FUSED = "^loss and gradient, 8192 x (32768|50257|128256)$"
_GRADIENT_ALONE = "^(loss Hessian product|KL and gradient), 8192 x 50257$"
_FEW_ROWS = "^(loss|loss and gradient|top 64), (8 x 262144|128 x 50257)$"

DEFAULT = ""
# For each plan, the workloads that it changes.
WORKLOADS = {
    DEFAULT: "|".join([_SUMS, _FUSED, _GRADIENT_ALONE, _FEW_ROWS]),
    "held_rounds=0": _FUSED,
    "held_rounds=2": _FUSED,
    "fused_threads=512": _FUSED,
    "fused_threads=256": _FUSED,
    "fused_packs_per_thread=8": _FUSED,
    "fused_packs_per_thread=32": _FUSED,
    "fewest_fused_rows=1000000": _FUSED,
    "packs_per_thread=16": _SUMS,
    "packs_per_thread=64": _SUMS,
    "gradient_packs_per_thread=16": _GRADIENT_ALONE,
    "busy_blocks=1024": _FEW_ROWS,
    # These two act on different workloads.
    "fewest_fused_rows=64,top_k_part=8192": _FEW_ROWS,
}


def job_name(plan: str) -> str:
    return f"plan-{plan or 'default'}"
