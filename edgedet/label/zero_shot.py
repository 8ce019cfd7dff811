"""OWL-ViT, OWLv2 and Grounding DINO as a detection stage. They find what their prompts name."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from edgedet.detections import Detections
from edgedet.errors import EdgedetError
from edgedet.export.hub.load import quiet
from edgedet.media.frames import Frame, make_image
from edgedet.models.devices import pick_device
from edgedet.pipeline.protocols import DetectionStage


class ZeroShot(DetectionStage):
    """Runs a model in transformers' format. No code in the folder is run, and no pickle.

    Args:
        prompts: One for each class, such as "forklift".
        shown: What the user called the model, for error messages.
    """

    batch_size = 1

    def __init__(self, folder: Path, prompts: Sequence[str], *, shown: str, device: str) -> None:
        self._prompts = tuple(prompts)
        self._device = pick_device(device)
        network, self._processor = _load(folder, shown)
        self._network = network.to(self._device)
        tokenizer, config = self._processor.tokenizer, network.config
        # Grounding DINO scores each token of one text. OWL scores each of several texts.
        self._tokens: list[list[int]] | None = None
        if config.model_type.endswith("grounding-dino"):
            self._text, self._tokens = _one_text(tokenizer, prompts)
            limit = config.max_text_len
        else:
            self._text = tokenizer(list(prompts), padding=True, return_tensors="pt")
            limit = config.text_config.max_position_embeddings
        if (length := self._text["input_ids"].shape[1]) > limit:
            raise EdgedetError(
                f"{shown} reads {limit} tokens, and the prompts need {length}. Shorten them."
            )
        self._pads_to_square = config.model_type == "owlv2"

    def prepare(self, frame: Frame) -> None:
        make_image(frame)

    def submit(self, frames: Sequence[Frame]) -> list[Detections]:
        return [self.detect(frame.image) for frame in frames]

    def drain(self) -> list[Detections]:
        return []

    @torch.inference_mode()
    def detect(self, image: np.ndarray) -> Detections:
        """Return every query's box with its best prompt, for an (H, W, 3) uint8 BGR image."""
        picture = Image.fromarray(image[..., ::-1])
        inputs = {**self._processor.image_processor(picture, return_tensors="pt"), **self._text}
        outputs = self._network(**{name: value.to(self._device) for name, value in inputs.items()})
        scores = outputs.logits[0].sigmoid().cpu().numpy()
        if self._tokens is not None:
            scores = np.stack([scores[:, tokens].max(axis=1) for tokens in self._tokens], axis=1)

        centres, sizes = np.split(outputs.pred_boxes[0].cpu().numpy(), 2, axis=1)
        extent = [max(picture.size)] * 2 if self._pads_to_square else picture.size
        boxes = np.hstack([centres - sizes / 2, centres + sizes / 2]) * np.tile(extent, 2)
        found = Detections(boxes, scores.max(axis=1), scores.argmax(axis=1), self._prompts)
        return found[np.argsort(-found.scores, kind="stable")]


def _one_text(tokenizer: Any, prompts: Sequence[str]) -> tuple[Any, list[list[int]]]:
    """Return the prompts as Grounding DINO was trained on them, and each one's token positions."""
    text, spans = "", []
    for prompt in map(str.lower, prompts):
        spans.append(range(len(text), len(text) + len(prompt)))
        text += f"{prompt}. "
    encoded = tokenizer(text.strip(), return_tensors="pt", return_offsets_mapping=True)
    offsets = encoded.pop("offset_mapping")[0].tolist()
    tokens = [
        [at for at, (start, end) in enumerate(offsets) if end > start and start in span]
        for span in spans
    ]
    if not all(tokens):
        raise EdgedetError(f"The teacher cannot read the prompt {prompts[tokens.index([])]!r}.")
    return encoded, tokens


def _load(folder: Path, shown: str) -> tuple[Any, Any]:
    """Return the network and its processor."""
    # With none of these, transformers would make a tokenizer that knows no word.
    if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.txt", "vocab.json")):
        raise EdgedetError(f"{shown} has no tokenizer. Save its processor there too.")
    safely: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
    try:
        with quiet():
            network, report = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(
                folder,
                use_safetensors=True,
                dtype="float32",
                attn_implementation="eager",  # A config may name a kernel to download instead.
                output_loading_info=True,
                **safely,
            )
            processor = transformers.AutoProcessor.from_pretrained(folder, **safely)
    except Exception as error:  # A damaged file fails in any of several libraries.
        cause = " ".join(str(error).split())[:300]
        raise EdgedetError(f"transformers cannot load {shown}: {cause}") from None
    if missing := sorted(report["missing_keys"]):  # transformers would make them up.
        raise EdgedetError(
            f"{shown} lacks {len(missing)} weights, such as {missing[0]}.\n"
            "Save the whole detector with `save_pretrained`."
        )
    return network.eval(), processor
