"""Finds how to quantize a model: from a table, from learned scales, or by calibrating."""

from __future__ import annotations

import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from onnx import ModelProto

from edgedet import output_kinds
from edgedet.errors import EdgedetError
from edgedet.files import PathLike, require_output
from edgedet.graph.half import to_half
from edgedet.graph.nodes import with_spec
from edgedet.quantize.accuracy import Accuracy, AccuracyMeter
from edgedet.quantize.calibrate import calibrate
from edgedet.quantize.equalise import equalise, useful_gains
from edgedet.quantize.guard import meet_budget
from edgedet.quantize.options import Int8Options, ModelOrigin
from edgedet.quantize.placement import (
    Recipe,
    find_layers,
    insert_qdq,
    layers_to_quantize,
    total_macs,
)
from edgedet.quantize.samples import Samples, choose_samples
from edgedet.quantize.sensitivity import measure_sensitivity
from edgedet.quantize.table import CalibrationTable, is_table, read_table, write_table
from edgedet.records import digest
from edgedet.spec import ModelSpec

TABLES = Path("calibration")
_MOST_NAMED = 12  # Of the layers in FP16, in the report.


def to_int8(graph: ModelProto, spec: ModelSpec, recipe: Recipe) -> ModelProto:
    """Return an FP32 graph of any batch size in INT8, with FP16 for the rest."""
    quantized = insert_qdq(equalise(graph, useful_gains(graph, recipe)), recipe)
    typed = to_half(quantized, finished_boxes=spec.decode.boxes == "finished")
    return with_spec(typed, replace(spec, precision="int8"))


def require_source(options: Int8Options, *, has_learned_ranges: bool = False) -> None:
    """Refuse options that give no way to the scales, or that would write over their own input."""
    if not (options.calib or options.table or has_learned_ranges):
        raise EdgedetError(
            "INT8 needs images to calibrate on. Add --calib with a dataset, an image folder or a "
            f"video,\nor --table with an earlier calibration of these weights, from {TABLES}/."
        )
    if options.table and options.calib and not is_table(options.calib):
        require_output(options.table, [options.calib], output_kinds.CALIBRATION_TABLE)


@dataclass(frozen=True)
class Quantizer:
    """Finds one model's recipe, and keeps it in a calibration table."""

    baseline: ModelProto  # In FP32 at batch 1, as `spec` describes it.
    spec: ModelSpec
    origin: ModelOrigin
    options: Int8Options

    def find_recipe(self) -> tuple[Recipe, list[str]]:
        """Return the recipe, and lines that tell the user what it is worth."""
        calib, layers = self.options.calib, find_layers(self.baseline)
        if not layers_to_quantize(self.baseline):
            raise EdgedetError("This model has no layer that can run in INT8. Use --fp16.")
        if calib is not None and not is_table(calib):
            recipe, notes = self._from_images(calib)
        elif stored := calib or self.options.table:
            table = self._read_own_table(stored)
            recipe, notes = table.recipe, [f"Using {stored}.", str(table.accuracy)]
        else:
            recipe = Recipe(ranges=self.origin.learned_ranges)
            notes = [
                "Using the scales learned in training. Add --calib to measure their accuracy here."
            ]
        int8_macs = sum(layer.macs for layer in layers if recipe.covers(layer))
        if not int8_macs:
            raise EdgedetError(
                "The INT8 scales name none of this model's layers. Calibrate with --calib."
            )
        share = int8_macs / total_macs(self.baseline)
        names = [layer.name for layer in layers if not recipe.covers(layer)]
        kept = ", ".join(names[:_MOST_NAMED]) or "none"
        if len(names) > _MOST_NAMED:
            kept += f" and {len(names) - _MOST_NAMED} more"
        notes.append(f"{share:.1%} of the multiply-adds are in INT8. Layers kept in FP16: {kept}.")
        return recipe, notes

    def _read_own_table(self, path: PathLike) -> CalibrationTable:
        """Read a table, and refuse one that was not made for this model and budget."""
        table, budget = read_table(path), self.options.max_drop
        names = {name for layer in find_layers(self.baseline) for name in layer.tensors}
        if table.model != self.origin.digest:
            problem = "was made for other weights, settings or classes"
        elif table.preprocess != self.spec.preprocess:
            height, width = table.preprocess.size
            problem = f"was made for another input size ({height}x{width}) or preprocessing"
        elif not names >= table.recipe.ranges.keys():
            problem = "names layers that this model lacks"
        elif budget is not None and not table.accuracy.meets(budget):
            problem = f"does not meet --max-drop {budget:g}"
        else:
            return table
        raise EdgedetError(f"The table {path} {problem}.\nCalibrate again with --calib.")

    def _from_images(self, source: PathLike) -> tuple[Recipe, list[str]]:
        options, spec = self.options, self.spec
        classes = None if spec.family == "RPN" else spec.classes
        with tempfile.TemporaryDirectory() as folder:
            samples = choose_samples(source, options.images, classes, Path(folder), spec.holdout)
            path = options.table or self._default_table(samples)
            if options.table is None:
                with suppress(EdgedetError):  # A missing or damaged table is made again.
                    table = self._read_own_table(path)
                    reused = f"Using {path}, made from the same model and images."
                    return table.recipe, [reused, str(table.accuracy), *samples.notes]
                if not Path(path).exists():  # Find out now if its folder cannot be written to.
                    require_output(path, (), output_kinds.CALIBRATION_TABLE)
            recipe, accuracy = self._within_budget(samples, Path(folder))
        table = CalibrationTable(
            model=self.origin.digest,
            preprocess=spec.preprocess,
            data=samples.fingerprint,
            method=options.method,
            max_drop=options.budget,
            accuracy=accuracy,
            recipe=recipe,
        )
        write_table(path, table)
        if self.origin.learned_ranges:
            how = "Used the learned scales"
        else:
            how = f"Calibrated on {len(samples.calibration)} images"
        return recipe, [f"{how}, and wrote {path}.", str(accuracy), *samples.notes]

    def _default_table(self, samples: Samples) -> Path:
        """Its name holds a digest of all that it depends on, so a table of that name is current."""
        options = self.options
        model = [self.origin.digest, self.spec.to_json()]
        key = digest([*model, samples.fingerprint, options.method, options.images, options.budget])
        return TABLES / f"{self.origin.label}-{key[:12]}.json"

    def _within_budget(self, samples: Samples, scratch: Path) -> tuple[Recipe, Accuracy]:
        graph, spec, files = self.baseline, self.spec, samples.calibration
        if self.origin.learned_ranges:
            recipe = Recipe(ranges=self.origin.learned_ranges)
        else:
            recipe = calibrate(graph, spec, files, self.options.method, through_swish=True)
        meter = AccuracyMeter(graph, spec, samples, scratch)
        layers = list(filter(recipe.covers, find_layers(graph)))

        def measure(trial: Recipe) -> Accuracy:
            return meter.measure(to_int8(graph, spec, trial))

        def sensitivity() -> dict[str, float]:
            return measure_sensitivity(equalise(graph, recipe.gains), spec, layers, recipe, files)

        return meet_budget(recipe, layers, self.options.budget, measure, sensitivity)
