# What all the detectors share: normalisation, a Swin backbone and an FPN as wide as it needs.
model = dict(
    data_preprocessor=dict(
        type="DetDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        pad_size_divisor=32,
    ),
    backbone=dict(type="SwinBackbone", arch="swin_t", pretrained="imagenet", drop_path_rate=0.2),
    neck=dict(
        type="SwinFPN",
        in_channels="auto",
        out_channels=256,
        num_outs=5,
        conv_cfg=dict(type="SwinConv2d"),
    ),
)
