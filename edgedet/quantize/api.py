"""Finds how to quantize a model: from a table, from learned scales, or by calibrating."""

from __future__ import annotations

import hashlib
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from onnx import ModelProto

from edgedet import output_kinds
from edgedet.config.settings import without
from edgedet.errors import EdgedetError
from edgedet.files import PathLike, require_output
from edgedet.graph.half import to_half
from edgedet.graph.nodes import with_spec
from edgedet.models.weights_file import Checkpoint
from edgedet.quantize.accuracy import Accuracy, Judge
from edgedet.quantize.calibrate import calibrate
from edgedet.quantize.equalise import equalise
from edgedet.quantize.guard import meet_budget
from edgedet.quantize.options import Int8Options
from edgedet.quantize.placement import Recipe, find_layers, insert_qdq, int8_share
from edgedet.quantize.samples import Samples, choose_samples
from edgedet.quantize.sensitivity import measure_sensitivity
from edgedet.quantize.table import Table, is_table, read_table, write_table
from edgedet.records import digest
from edgedet.spec import ModelSpec

TABLES = Path("calibration")


def to_int8(graph: ModelProto, spec: ModelSpec, recipe: Recipe) -> ModelProto:
    """Return an FP32 graph of any batch size in INT8, with FP16 for the rest."""
    quantized = to_half(insert_qdq(equalise(graph, recipe.gains), recipe))
    return with_spec(quantized, replace(spec, precision="int8"))


def require_source(options: Int8Options, checkpoint: Checkpoint) -> None:
    if not (options.calib or options.table or checkpoint.ranges):
        raise EdgedetError(
            "INT8 needs images to calibrate on. Add --calib with a dataset, an image folder or a "
            f"video,\nor --table with an earlier calibration of these weights, from {TABLES}/."
        )
    if options.table and options.calib and not is_table(options.calib):
        require_output(options.table, [options.calib], output_kinds.CALIBRATION_TABLE)


@dataclass(frozen=True)
class Quantizer:
    baseline: ModelProto  # In FP32 at batch 1, as `spec` describes it.
    spec: ModelSpec
    checkpoint: Checkpoint
    options: Int8Options
    label: str  # Starts the name of a new table.

    def find_recipe(self) -> tuple[Recipe, list[str]]:
        """Return the recipe, and lines that tell the user what it is worth."""
        calib, path = self.options.calib, self.options.table
        if calib is not None and not is_table(calib):
            recipe, notes = self._from_images(calib)
        elif stored := calib or path:
            table = self._checked(read_table(stored), stored)
            recipe, notes = table.recipe, [f"Using {stored}.", str(table.accuracy)]
        else:
            recipe = Recipe(ranges=self.checkpoint.ranges)
            notes = [
                "Using the scales learned in training. Add --calib to measure their accuracy here."
            ]
        layers = find_layers(self.baseline)
        if not (share := int8_share(layers, recipe)):
            raise EdgedetError(
                "The INT8 scales name none of this model's layers. Calibrate with --calib."
            )
        kept = ", ".join(layer.name for layer in layers if not recipe.covers(layer)) or "none"
        return recipe, [
            *notes,
            f"{share:.1%} of the multiply-adds are in INT8. Layers kept in FP16: {kept}.",
        ]

    def _model_digest(self) -> str:
        weights = hashlib.sha256()
        for name, tensor in sorted(self.checkpoint.weights.items()):
            weights.update(name.encode() + tensor.double().numpy().tobytes())
        layout = without((self.checkpoint.settings or {}).get("model"), "train_cfg", "test_cfg")
        return digest([weights.hexdigest(), layout, self.spec.classes])

    def _checked(self, table: Table, path: PathLike) -> Table:
        names = {name for layer in find_layers(self.baseline) for name in layer.tensors}
        budget, (height, width) = self.options.max_drop, table.preprocess.size
        if table.model != self._model_digest():
            problem = "was made for other weights, settings or classes"
        elif table.preprocess != self.spec.preprocess:
            problem = f"was made for another input size ({height}x{width}) or preprocessing"
        elif not names >= table.recipe.ranges.keys():
            problem = "names layers that this model lacks"
        elif budget is not None and not table.accuracy.meets(budget):
            problem = f"does not meet --max-drop {budget:g}"
        else:
            return table
        raise EdgedetError(f"The table {path} {problem}.\nCalibrate again with --calib.")

    def _from_images(self, source: PathLike) -> tuple[Recipe, list[str]]:
        options, spec, model = self.options, self.spec, self._model_digest()
        with tempfile.TemporaryDirectory() as folder:
            classes = None if spec.family == "RPN" else spec.classes
            holdout = self.checkpoint.holdout
            samples = choose_samples(source, options.images, classes, Path(folder), holdout)
            key = digest(
                [
                    model,
                    spec.to_json(),
                    samples.fingerprint,
                    options.method,
                    options.images,
                    options.budget,
                ]
            )
            path = options.table or TABLES / f"{self.label}-{key[:12]}.json"
            if options.table is None:
                with suppress(EdgedetError):  # Its name is its key. A damaged one is made again.
                    table = self._checked(read_table(path), path)
                    return table.recipe, [
                        f"Using {path}, made from the same model and images.",
                        str(table.accuracy),
                        *samples.notes,
                    ]
                if not Path(path).exists():  # Find out now if its folder cannot be written to.
                    require_output(path, (), output_kinds.CALIBRATION_TABLE)
            recipe, accuracy = self._guarded(samples, Path(folder))
        table = Table(
            model=model,
            preprocess=spec.preprocess,
            data=samples.fingerprint,
            method=options.method,
            max_drop=options.budget,
            accuracy=accuracy,
            recipe=recipe,
        )
        write_table(path, table)
        how = (
            "Used the learned scales"
            if self.checkpoint.ranges
            else f"Calibrated on {len(samples.calibration)} images"
        )
        return recipe, [f"{how}, and wrote {path}.", str(accuracy), *samples.notes]

    def _guarded(self, samples: Samples, scratch: Path) -> tuple[Recipe, Accuracy]:
        graph, spec, files = self.baseline, self.spec, samples.calibration
        learned = self.checkpoint.ranges
        recipe = (
            Recipe(ranges=learned)
            if learned
            else calibrate(graph, spec, files, self.options.method)
        )
        judge, layers = Judge(graph, spec, samples, scratch), find_layers(graph)
        return meet_budget(
            recipe,
            layers,
            self.options.budget,
            lambda trial: judge(to_int8(graph, spec, trial)),
            lambda: measure_sensitivity(equalise(graph, recipe.gains), spec, layers, recipe, files),
        )
