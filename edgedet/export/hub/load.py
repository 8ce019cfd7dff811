"""Loads a detector and its image processor with transformers' own classes, from data files only."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import logging

from edgedet.errors import EdgedetError


@dataclass(frozen=True, kw_only=True)
class Family:
    """What edgedet must know of one `model_type`."""

    name: str
    model_class: str
    softmax: bool = False  # Whether a query has one class, and a last logit for "no object".
    masks_padding: bool = True  # Whether the network hides padding from its attention.


FAMILIES = {
    "detr": Family(name="DETR", model_class="DetrForObjectDetection", softmax=True),
    "rt_detr": Family(name="RT-DETR", model_class="RTDetrForObjectDetection", masks_padding=False),
    "rt_detr_v2": Family(
        name="RT-DETRv2", model_class="RTDetrV2ForObjectDetection", masks_padding=False
    ),
    "d_fine": Family(name="D-FINE", model_class="DFineForObjectDetection", masks_padding=False),
    "lw_detr": Family(name="LW-DETR", model_class="LwDetrForObjectDetection"),
    "rf_detr": Family(name="RF-DETR", model_class="RfDetrForObjectDetection"),
}


@dataclass(frozen=True, kw_only=True)
class HubModel:
    """A loaded detector. `network` and `processor` are transformers' objects."""

    family: Family
    network: Any
    processor: Any


def load_hub_model(folder: Path, shown: str) -> HubModel:
    """Load what `save_pretrained` wrote, in FP32. No code in the folder is run, and no pickle.

    Args:
        shown: What the user called the model, for error messages.
    """
    settings = _read_settings(folder, shown)
    family = _family_of(settings, shown)
    if not any(folder.glob("model*.safetensors")):
        raise EdgedetError(
            f"{shown} has no model.safetensors. edgedet opens no pytorch_model.bin, because a "
            "pickle can run code.\nIf you trust it, load it in transformers and `save_pretrained`."
        )
    if not any(folder.glob("*processor_config.json")):
        raise EdgedetError(
            f"{shown} has no preprocessor_config.json, so its preprocessing is unknown.\n"
            "Write it there with the image processor's `save_pretrained`."
        )
    try:
        with quiet():
            model_class = getattr(transformers, family.model_class)
            network, report = model_class.from_pretrained(
                folder,
                config=model_class.config_class.from_dict(settings),
                use_safetensors=True,
                local_files_only=True,
                dtype="float32",
                attn_implementation="eager",  # A config may name a kernel to download instead.
                ignore_mismatched_sizes=True,  # They are refused below, by name.
                output_loading_info=True,
            )
            processor = transformers.AutoImageProcessor.from_pretrained(
                folder, local_files_only=True, trust_remote_code=False
            )
    except Exception as error:  # A damaged file fails in any of several libraries.
        cause = " ".join(str(error).split())[:300]
        raise EdgedetError(f"transformers cannot load {shown}: {cause}") from None
    # transformers would fill these with random numbers.
    if unfit := sorted([*report["missing_keys"], *(key[0] for key in report["mismatched_keys"])]):
        raise EdgedetError(
            f"The weights in {shown} do not fit its config.json: {len(unfit)} are missing or of "
            f"another shape, such as {unfit[0]}.\nSave the whole detector with `save_pretrained`."
        )
    return HubModel(
        family=family, network=network.eval().requires_grad_(False), processor=processor
    )


def _read_settings(folder: Path, shown: str) -> dict[str, Any]:
    try:
        settings = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise EdgedetError(f"Cannot read the config.json of {shown}: {error}.") from None
    if not isinstance(settings, dict):
        raise EdgedetError(f"The config.json of {shown} is not a JSON object.")
    if settings.get("backbone") and not settings.get("backbone_config"):
        _spell_out_backbone(settings, shown)
    # RT-DETR and D-FINE can fix their anchors and positions to one size. These follow the input.
    return settings | {key: None for key in ("anchor_image_size", "eval_size") if key in settings}


def _spell_out_backbone(settings: dict[str, Any], shown: str) -> None:
    """transformers 4 stored only a backbone's name, which transformers 5 looks up on the hub."""
    from_timm = settings.get("use_timm_backbone", True) and "/" not in str(settings["backbone"])
    if not (
        from_timm and (settings.get("backbone_kwargs") or settings.get("model_type") == "detr")
    ):
        raise EdgedetError(
            f"The config.json of {shown} leaves its backbone to be fetched from elsewhere.\n"
            "Load it in transformers and `save_pretrained`, which writes the backbone out."
        )
    if arguments := settings.pop("backbone_kwargs", None):  # With none, DETR has its defaults.
        name = settings.pop("backbone")
        settings["backbone_config"] = {"model_type": "timm_backbone", "backbone": name, **arguments}


def _family_of(settings: dict[str, Any], shown: str) -> Family:
    kind = str(settings.get("model_type"))
    if kind not in FAMILIES:
        names = ", ".join(family.name for family in FAMILIES.values())
        raise EdgedetError(f"{shown} is a model of type {kind!r}. edgedet exports {names}.")
    if settings.get("auto_map"):
        raise EdgedetError(f"{shown} needs code of its own, and edgedet runs none from a model.")
    for architecture in settings.get("architectures") or []:
        if "Segmentation" in architecture:
            raise EdgedetError(f"{shown} is a {architecture}. edgedet exports only detectors.")
    return FAMILIES[kind]


@contextmanager
def quiet() -> Iterator[None]:
    """Hide the loading report and its progress bar. What matters in it becomes an error."""
    level, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bar:
            logging.enable_progress_bar()
