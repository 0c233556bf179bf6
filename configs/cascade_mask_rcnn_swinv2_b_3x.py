# Cascade Mask R-CNN on SwinV2-B, 36 epochs of COCO with scales and crops.
_base_ = "cascade_mask_rcnn_swin_b_3x.py"

model = dict(backbone=dict(arch="swinv2_b"))
