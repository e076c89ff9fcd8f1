"""Reads the machine code of every CUDA kernel, for every architecture."""

import pathlib
import re
import tempfile
from typing import ClassVar

from absl.testing import absltest, parameterized

from bench import sass
from bench.forecast import machine_code
from bench.forecast.workloads import WORKLOADS, Launch, Pass
from jaxlp._core import backends
from tests import support

ARCHITECTURES = ("sm_75", "sm_80", "sm_90", "sm_100", "sm_120")
# How many 16-byte loads the loop of each kernel has. Embedding kernels have forms for rows that
# are not whole packs, whose names say that a thread takes one element, or four 16-bit ones. Eight
# codes take at most 8 bytes.
WIDE_LOADS = {
    "SoftmaxRows": 4,
    "TangentRows": 6,
    "GradientRows": 4,
    "SoftTargetRows": 2,
    "MixedTangent": 2,
    "MixedGradient": 2,
    "CurvatureRows": 2,
    "DivergenceRows": 2,
    "DivergenceTangent": 3,
    "SelectTop": 4,
    "SelectMany": 4,
    "Sparsify": 2,
    "SampleRows": 2,
    "TallyRows": 2,
    "MaskRows": 1,
    "GatherRows": 4,
    "SumSlices": 4,
    "MergeSlices": 1,
    "DotRows": 2,
    "FindShrinks": 1,
    "WriteWholeRows": 4,
}
NARROW = r"Li1E|F16ELi4E|AnyCode"
OTHERS = (
    "MergeSplits",
    "EnterPages",
    "CountDigits",
    "PlaceEntries",
    "SortBySamples",
    "ListEntries",
    "ListBags",
    "ScaleBags",
    "LocateSlots",
    "ShiftUnits",
    "GradientOfPicks",
    "MergeTops",
    "OrderTiles",
    "OrderPairs",
)


class MachineCodeTest(support.TestCase):
    listings: ClassVar = {}

    def dump(self, *flags):
        return machine_code.cuobjdump(*flags, backends.cuda.__file__)

    def functions(self, architecture):
        if architecture not in self.listings:
            self.listings[architecture] = self.dump("-sass", "-arch", architecture)
        return self.listings[architecture].split("Function : ")[1:]

    def test_has_ptx_for_later_cards(self):
        found = set(re.findall(r"(sm_\d+)\.ptx", self.dump("--list-ptx")))
        self.assertEqual(found, {ARCHITECTURES[0]})

    def test_variant_lists_the_code_in_cmake_notation(self):
        oldest, *others = (name.removeprefix("sm_") for name in ARCHITECTURES)
        self.assertEqual(backends.cuda.variant.split(), [oldest, *(f"{n}-real" for n in others)])

    @parameterized.parameters(*ARCHITECTURES)
    def test_no_local_memory_and_wide_loads(self, architecture):
        usage = re.findall(
            r"Function (\S+):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)",
            self.dump("-res-usage", "-arch", architecture),
        )
        self.assertEmpty([name for name, stack, local in usage if (stack, local) != ("0", "0")])
        functions = self.functions(architecture)
        self.assertLen(functions, len(usage))
        seen = set()
        for function in functions:
            name = function.split()[0]
            (kernel,) = (
                kernel for kernel in (*WIDE_LOADS, *OTHERS) if re.search(f"{kernel}(?!Args)", name)
            )
            seen.add(kernel)
            self.assertNotRegex(function, r"\b(LDL|STL)\b|\b(ATOM|RED)G?\.[\w.]*F(16|32)", name)
            if kernel in WIDE_LOADS and not re.search(NARROW, name):
                self.assertGreaterEqual(
                    len(re.findall(r"LDG\.E[\w.]*\.128", function)), WIDE_LOADS[kernel], name
                )
        self.assertSameElements(seen, [*WIDE_LOADS, *OTHERS])

    @parameterized.named_parameters(
        # An H200 at the speed of a copy has time for 15.8 instructions on each bf16 element that it
        # reads or writes. A tangent or a gradient moves two, and the fused kernel runs two loops.
        ("sums", "SoftmaxRows", {"writes": False, "capped": False}, 8),
        ("capped_sums", "SoftmaxRows", {"writes": False, "capped": True}, 16),
        ("fused_gradient", "SoftmaxRows", {"writes": True, "capped": False}, 11),
        ("capped_fused_gradient", "SoftmaxRows", {"writes": True, "capped": True}, 26),
        ("tangent", "TangentRows", {"writes": False, "capped": False}, 20),
        ("capped_tangent", "TangentRows", {"writes": False, "capped": True}, 32),
        ("gradient", "GradientRows", {"writes": True, "capped": False}, 16),
        ("capped_gradient", "GradientRows", {"writes": True, "capped": True}, 31),
    )
    def test_instructions_an_element_of_bf16_on_hopper(self, kernel, form, budget):
        (function,) = (f for f in self.functions("sm_90") if re.match(rf"\S*{kernel}\S*BF16", f))
        loads = WIDE_LOADS[kernel]
        elements = 8 * loads // (2 if kernel == "TangentRows" else 1)
        costs = []
        for turn in sass.turns(function, loads=loads, exponentials=elements):
            writes = sass.count("STG", turn) > 0
            capped = sass.count("FFMA", turn) >= 6 * elements  # The polynomial.
            if form == {"writes": writes, "capped": capped}:
                costs.append(len(turn) / elements)
        self.assertBetween(min(costs), 5, budget)  # To unpack, shift, scale, exponentiate and add.


ENTROPY_TANGENT = [Launch("MixedTangent", "reduction in columns", [Pass(8, reads=2)])]


class TwoArraysTest(parameterized.TestCase):
    """The loops that read a second array beside the logits, for bf16 on Hopper."""

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        folder = pathlib.Path(cls.enter_context(tempfile.TemporaryDirectory()))
        cls.cubins = machine_code.cubins_of([pathlib.Path(backends.cuda.__file__)], folder)

    @parameterized.named_parameters(
        ("soft_targets", WORKLOADS["soft targets and gradient"][1], 40),
        ("kl", WORKLOADS["KL and gradient"][1], 40),
        ("small_kl", WORKLOADS["small KL and gradient"][1], 98),
        ("jsd", WORKLOADS["JSD and gradient"][1], 148),
        ("hessian_product", WORKLOADS["loss Hessian product"][1][1:], 20),
        ("entropy_tangent", ENTROPY_TANGENT, 27),
    )
    def test_instructions_a_class_and_bytes_in_flight(self, launches, budget):
        (launch,) = launches
        kernel = machine_code.Kernel(self.cubins, launch.kernel)
        turns = [kernel.turn(loop, element_bytes=2) for loop in launch.passes]
        self.assertBetween(sum(map(len, turns)) / 8, budget * 0.8, budget)
        for loop, turn in zip(launch.passes, turns, strict=True):
            self.assertEqual(sass.count("LDG", turn), sass.count(sass.WIDE_LOAD, turn))
            self.assertEqual(sass.count("STG", turn), sass.count(r"STG\S*\.128", turn))
            self.assertEqual(sass.count(r"CCTL\.E\.PF2", turn), loop.reads)
        # So a core has 512 threads. Two rounds of theirs, which are prefetched, come to 32 KiB.
        self.assertLessEqual(kernel.registers, 128)


if __name__ == "__main__":
    absltest.main()
