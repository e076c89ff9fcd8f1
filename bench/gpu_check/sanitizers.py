"""The jobs under compute-sanitizer: one for each of its tools, and an experiment."""

from bench.gpu_check.job import Job, Step, pytest_command
from bench.gpu_check.results import Results

# Small cases on both sides of the kernels' thresholds. None has a matrix product, with which a test
# has hung under the sanitizer. The plugin in reach.py fails them if they miss a custom call.
_SMALL_CASES = (
    "kernel_test or exported_test or each_handler or each_threshold or slices"
    " or masked_classes or key_decides or narrower or steps_with_each_pair or more_features"
)
_WITH_PRODUCTS = (
    "linear or Version3 or logits_from or product_kernel or log_probs_test or divergence_test"
    " or soft_targets_test or top_k_test"
)
SELECTED_TESTS = (
    *("-k", f"({_SMALL_CASES}) and not ({_WITH_PRODUCTS})"),
    *("tests/loss", "tests/rows", "tests/stored", "tests/operations/handlers_test.py"),
)
_ONLY_JAXLP = "--kernel-name=kns=jaxlp"
_TOOLS = {
    "memcheck": [_ONLY_JAXLP],
    "racecheck": [_ONLY_JAXLP],
    "synccheck": [_ONLY_JAXLP],
    "initcheck": [],  # It has to see what XLA's kernels write.
}
# XLA's own allocator cuts arrays from one pool, which hides overruns and stale contents.
_PLATFORM_ALLOCATOR = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
_NO_AUTOTUNING = {"XLA_FLAGS": "--xla_gpu_autotune_level=0"}

_TEST_THAT_HUNG = "test_past_each_blocking_threshold"
_ON_KERNELS = "tests/loss/linear_cross_entropy_test.py"
_ON_REFERENCE = "tests/cuda/linear_loss_on_reference.py"
_AS_IT_FAILED = "experiment-control"
_WITHOUT_JAXLP = "experiment-reference"
_WITHOUT_AUTOTUNING = "experiment-no-autotuning"


def _under(tool: str, flags: list[str]) -> list[str]:
    common = "--error-exitcode=1", "--report-api-errors=no", "--target-processes=all"
    return ["compute-sanitizer", f"--tool={tool}", *common, *flags]


def on_every_kernel(rehearsal: bool) -> Step:
    """These jobs cannot resume, since a tool gives its verdict only at its end."""
    tests = [*pytest_command(workers=4), "-p", "bench.gpu_check.reach", *SELECTED_TESTS]
    if rehearsal:
        return [Job("sanitized-tests", tests, 180)]
    environment = _PLATFORM_ALLOCATOR | _NO_AUTOTUNING
    return [
        Job(tool, [*_under(tool, flags), *tests], 180, environment)
        for tool, flags in _TOOLS.items()
    ]


def experiment() -> Step:
    """Why a test of the linear loss hangs or faults under the sanitizer on an H100.

    It is the only sanitized test with matrix products, so XLA's autotuner is the suspect. The first
    job repeats the failure. The second runs no kernel of jaxlp, so a failure there clears them. The
    last checks every kernel without the autotuner, and is the only one that has to pass.
    """

    def command(file: str, *flags: str) -> list[str]:
        tests = *pytest_command(workers=4), "-k", _TEST_THAT_HUNG, file
        return [*_under("memcheck", list(flags)), *tests]

    strict = _PLATFORM_ALLOCATOR | _NO_AUTOTUNING | {"CUDA_LAUNCH_BLOCKING": "1"}
    return [
        Job(_AS_IT_FAILED, command(_ON_KERNELS, _ONLY_JAXLP), 90, must_pass=False),
        Job(_WITHOUT_JAXLP, command(_ON_REFERENCE, _ONLY_JAXLP), 90, must_pass=False),
        Job(_WITHOUT_AUTOTUNING, command(_ON_KERNELS), 90, strict),
    ]


def finding(results: Results) -> str | None:
    """What the experiment shows, once its jobs have ended."""
    if any(map(results.is_waiting, experiment())):
        return None
    passed = results.passed
    if not passed(_WITHOUT_AUTOTUNING):
        return "The linear loss fails memcheck without autotuning too. Its log has the reason."
    clean = "The linear loss passes memcheck without autotuning."
    if not passed(_WITHOUT_JAXLP):
        return f"{clean} With autotuning, jaxlp.reference fails, and it runs no jaxlp kernel."
    if not passed(_AS_IT_FAILED):
        return f"{clean} As first run it still fails, and jaxlp.reference does not."
    return f"{clean} It also passes with autotuning, so the failure did not recur."
