# Cascade Mask R-CNN on SwinV2-T, 36 epochs of COCO with scales and crops.
_base_ = "cascade_mask_rcnn_swin_t_3x.py"

model = dict(backbone=dict(arch="swinv2_t"))
