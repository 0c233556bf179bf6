# Faster R-CNN on Swin-T, 12 epochs of COCO at a fixed scale.
_base_ = [
    "_base_/models/faster_rcnn.py",
    "_base_/datasets/coco_detection.py",
    "_base_/schedules/adamw_1x.py",
    "_base_/runtime.py",
]
