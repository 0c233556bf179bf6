# Mask R-CNN on Swin-T, 36 epochs of COCO with large-scale jitter and copy-paste.
_base_ = [
    "_base_/models/mask_rcnn.py",
    "_base_/datasets/coco_instance_lsj.py",
    "_base_/schedules/adamw_3x.py",
    "_base_/runtime.py",
]
