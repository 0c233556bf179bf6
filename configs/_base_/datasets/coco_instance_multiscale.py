# COCO 2017 with masks. Training draws a short side of 480 to 800, half the time from a random crop.
_base_ = "coco_instance.py"

# mmengine leaves names that start with two underscores out of the config.
__resize = dict(
    type="RandomChoiceResize",
    scales=[(side, 1333) for side in range(480, 801, 32)],
    keep_ratio=True,
)
__crop = [
    dict(__resize, scales=[(400, 1333), (500, 1333), (600, 1333)]),
    dict(
        type="RandomCrop",
        crop_type="absolute_range",
        crop_size=(384, 600),
        allow_negative_crop=True,
    ),
]

_base_.train_dataloader.dataset.pipeline[2:4] = [
    dict(type="RandomFlip", prob=0.5),
    dict(type="RandomChoice", transforms=[[__resize], [*__crop, __resize]]),
]
