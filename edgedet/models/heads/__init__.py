"""Heads. A new one is a file here and a row in this table."""

from edgedet.models.heads.atss import AtssHead
from edgedet.models.heads.base import Head
from edgedet.models.heads.retina import RetinaHead, RetinaSepBnHead
from edgedet.models.heads.rpn import RpnHead
from edgedet.models.heads.rtmdet import RtmDetHead
from edgedet.models.heads.yolof import YolofHead

# A head's `type` in a config -> its class.
HEADS: dict[str, type[Head]] = {
    "RetinaHead": RetinaHead,
    "RetinaSepBNHead": RetinaSepBnHead,
    "ATSSHead": AtssHead,
    "YOLOFHead": YolofHead,
    "RTMDetSepBNHead": RtmDetHead,
    "RPNHead": RpnHead,
}
