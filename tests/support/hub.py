"""Tiny detectors of each hub family, with seeded weights, saved as a fine-tuned folder is."""

import torch
import transformers as hf

NAMES = ["N/A", "cat", "dog", "N/A", "bird"]
SIZE = {"height": 96, "width": 128}
_DECODER = {"d_model": 32, "decoder_layers": 2, "decoder_ffn_dim": 32, "num_queries": 20}
_RT_DETR = _DECODER | {
    "encoder_in_channels": [16, 24, 32],
    "encoder_hidden_dim": 32,
    "encoder_ffn_dim": 32,
    "encoder_attention_heads": 2,
    "decoder_in_channels": [32, 32, 32],
    "decoder_attention_heads": 2,
    "hidden_expansion": 0.5,
    "anchor_image_size": [96, 128],
}
_LW_DETR = _DECODER | {
    "decoder_self_attention_heads": 2,
    "decoder_cross_attention_heads": 2,
    "group_detr": 2,
}
_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1]}
_VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "out_indices": [1, 2]}


def _config_and_processor(kind):
    if kind == "detr":
        config = hf.DetrConfig(
            backbone_config=hf.ResNetConfig(**_RESNET, out_indices=[4]),
            encoder_layers=1,
            encoder_ffn_dim=32,
            encoder_attention_heads=2,
            decoder_attention_heads=2,
            **_DECODER,
        )
        return config, hf.DetrImageProcessor(size={"shortest_edge": 96, "longest_edge": 128})
    if kind in ("rt_detr", "rt_detr_v2"):
        backbone = hf.RTDetrResNetConfig(**_RESNET, out_indices=[2, 3, 4])
        make = hf.RTDetrConfig if kind == "rt_detr" else hf.RTDetrV2Config
        return make(backbone_config=backbone, **_RT_DETR), hf.RTDetrImageProcessor(size=SIZE)
    if kind == "d_fine":
        backbone = hf.HGNetV2Config(
            stem_channels=[3, 8, 8],
            stage_in_channels=[8, 8, 16, 24],
            stage_mid_channels=[8, 8, 8, 8],
            stage_out_channels=[8, 16, 24, 32],
            hidden_sizes=[8, 16, 24, 32],
            stage_num_blocks=[1, 1, 1, 1],
            stage_numb_of_layers=[1, 1, 1, 1],
            out_indices=[2, 3, 4],
        )
        config = hf.DFineConfig(backbone_config=backbone, depth_mult=0.34, **_RT_DETR)
        return config, hf.RTDetrImageProcessor(size=SIZE)
    if kind == "lw_detr":
        backbone = hf.LwDetrViTConfig(
            **_VIT, image_size=128, pretrain_image_size=64, num_windows=4, window_block_indices=[0]
        )
        config = hf.LwDetrConfig(
            backbone_config=backbone, projector_scale_factors=[1.0], **_LW_DETR
        )
        return config, hf.DeformableDetrImageProcessor(size=SIZE)
    backbone = hf.RfDetrDinov2Config(**_VIT, image_size=64, patch_size=16, num_windows=2)
    config = hf.RfDetrConfig(backbone_config=backbone, c2f_num_blocks=1, **_LW_DETR)
    return config, hf.RfDetrImageProcessor(size=SIZE)


def save_tiny_detector(kind, folder, processor=None, **settings):
    """Write a detector whose every query, class and pixel matters, and return its folder."""
    torch.manual_seed(0)
    config, usual = _config_and_processor(kind)
    config.update(settings)
    config.id2label = dict(enumerate(NAMES))
    config.label2id = {name: label for label, name in enumerate(NAMES)}
    network = hf.AutoModelForObjectDetection.from_config(config)
    with torch.no_grad():
        # Fresh box heads and sampling offsets are all zeros, which would hide faults in them.
        for name, weight in network.named_parameters():
            if weight.ndim in (2, 4):
                gain = 0.3 if "bbox" in name else 1.0
                weight.normal_(std=gain * weight[0].numel() ** -0.5)
            if "query_position" in name:
                weight.normal_(std=2.0)
        for name, values in network.state_dict().items():
            if values.ndim == 1 and name.endswith(".weight"):  # Norms' scales start near 0 too.
                values.uniform_(0.8, 1.2)
    network.save_pretrained(folder)
    (processor or usual).save_pretrained(folder)
    return folder
