# Cascade Mask R-CNN on SwinV2-B with window 16, 36 epochs of COCO with scales and crops.
_base_ = "cascade_mask_rcnn_swinv2_b_3x.py"

model = dict(backbone=dict(window_size=16))
