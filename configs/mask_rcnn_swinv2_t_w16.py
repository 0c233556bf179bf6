# Mask R-CNN on SwinV2-T with window 16, 12 epochs of COCO at a fixed scale.
_base_ = "mask_rcnn_swinv2_t.py"

model = dict(backbone=dict(window_size=16))
