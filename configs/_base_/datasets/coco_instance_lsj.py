# COCO 2017 with masks. Training scales by 0.1 to 2, crops and pads to 1024×1024 (large-scale
# jitter), and pastes in the instances of a second such image (copy-paste).
_base_ = "coco_instance.py"

# mmengine leaves names that start with two underscores out of the config.
__size = (1024, 1024)
__jitter = [
    dict(type="SwinLoadImage"),
    dict(type="SwinLoadAnnotations", with_bbox=True, with_mask=True),
    dict(type="RandomResize", scale=__size, ratio_range=(0.1, 2.0), keep_ratio=True),
    dict(type="RandomCrop", crop_size=__size, recompute_bbox=True, allow_negative_crop=True),
    dict(type="FilterAnnotations", min_gt_bbox_wh=(1e-2, 1e-2), keep_empty=False),
    dict(type="RandomFlip", prob=0.5),
    dict(type="Pad", size=__size, pad_val=dict(img=(114, 114, 114))),
]

train_dataloader = dict(
    batch_sampler=None,
    dataset=dict(
        _delete_=True,
        type="MultiImageMixDataset",
        dataset=dict(_base_.train_dataloader.dataset, pipeline=__jitter),
        pipeline=[dict(type="CopyPaste", max_num_pasted=100), dict(type="PackDetInputs")],
    ),
)
