"""Training steps on each device. They need none of the packages that validation does."""

from dataclasses import replace

import pytest
import torch
from support.models import FAMILIES, TINY

from edgedet.config.load import load_settings, with_class_count
from edgedet.config.settings import with_options
from edgedet.data.loader import BatchMaker, DataOrder, load_batches
from edgedet.data.read import load_split
from edgedet.models.detector import Model
from edgedet.models.devices import pick_device
from edgedet.models.read_model import read_model
from edgedet.train.learner import Learner, half_type
from edgedet.train.processes import Processes
from edgedet.train.read_training import read_training
from edgedet.train.schedule import Schedule
from edgedet.train.teacher import make_lesson

GPU = pytest.mark.gpu


@pytest.mark.parametrize("preset", [*(f"{family}-nano" for family in FAMILIES), "retinanet-small"])
@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", None),
        pytest.param("cuda", None, marks=GPU),
        pytest.param("cuda", "float16", marks=GPU),
    ],
)
def test_steps_on_one_batch_lower_its_loss(scenes, preset, device, dtype):
    options = {**TINY, "input_size": [96, 128], "optim_wrapper.dtype": dtype, "param_scheduler": []}
    options["train_dataloader.dataset.pipeline.0.size"] = [128, 96]
    settings = with_options(with_class_count(load_settings(preset), 3), options)
    torch.manual_seed(0)
    model, config, on_gpu = (
        Model(read_model(settings, training=True)),
        read_training(settings),
        device == "cuda",
    )
    split, processes, lesson = load_split(scenes, "train"), Processes(pick_device(device)), None
    if config.teacher:
        tiny = replace(config.teacher, model_name="test_vit", pretrained=False)
        half = half_type(config.optim, processes.device)
        lesson = make_lesson(tiny, split, model.config, processes.device, half)
    learner = Learner(model, config, Schedule((), 1, 20), processes, lesson)
    order = DataOrder(split, config.loading, 2, seed=0)
    maker = BatchMaker(split, order, config.loading, model.config, lesson and lesson.grids)
    (batch,) = load_batches(maker, order.shares(range(1), 0, 1), workers=int(on_gpu), pin=on_gpu)
    losses = [learner.step(batch, step)["loss"] for step in range(19)]
    # A one-stage model's step must not wait for the host, unless Muon needs FP16's loss scaler.
    watch = on_gpu and model.roi_head is None and not (config.teacher and dtype)
    try:
        if watch:
            torch.cuda.set_sync_debug_mode("error")
        losses.append(learner.step(batch, 19)["loss"])
    finally:
        if watch:
            torch.cuda.set_sync_debug_mode("default")
    assert learner.is_finite() and min(losses[-5:]) < losses[0]
    assert learner.result.detect(split[0].read(), split.classes).boxes.shape[1] == 4
