"""The built-in configs, in the same layout as a config file's, so that options work on them too.

Training fits a preset's classes, input size, anchors and length to the data (`train/fit.py`), and
stores the result in the checkpoint. So a change here does not affect stored checkpoints.
"""

from edgedet.config.presets.base import Preset
from edgedet.config.presets.native import NATIVE_PRESETS
from edgedet.config.presets.rtmdet import RTMDET_PRESETS
from edgedet.config.presets.torchvision import TORCHVISION_PRESETS

PRESETS: dict[str, Preset] = {**NATIVE_PRESETS, **RTMDET_PRESETS, **TORCHVISION_PRESETS}
