"""Runs the build's check on the emulated board: `stand_in.py SOURCE PLAN [swapped]`.

There is no GPU, so PLAN is an ONNX file that runs on the CPU in a plan's place. That proves the
check's own half, in its own process: the reference, the comparison and the verdict.
"""

import sys
from pathlib import Path

from edgedet.engine import check_process, plan_check
from edgedet.formats.model_file import read_spec
from edgedet.runtime.onnx_runtime import OnnxBackend


class CpuPlan(OnnxBackend):
    def layers(self):
        return []


class SwappedPlan(CpuPlan):
    """A faulty plan, which takes red for blue."""

    def _load(self, images):
        super()._load([image[..., ::-1] for image in images])


def check_plan(plan, source, swapped):
    plan_check.PlanBackend = SwappedPlan if swapped else CpuPlan
    return plan_check.check_plan(plan, read_spec(source), source)


if __name__ == "__main__":
    source, plan, *swapped = sys.argv[1:]
    check_process.CHECK = "stand_in:check_plan"
    print(*check_process.run_check([Path(plan), Path(source), bool(swapped)]))
