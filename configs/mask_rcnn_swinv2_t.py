# Mask R-CNN on SwinV2-T, 12 epochs of COCO at a fixed scale.
_base_ = "mask_rcnn_swin_t.py"

model = dict(backbone=dict(arch="swinv2_t"))
