# Mask R-CNN on SwinV2-S, 36 epochs of COCO with scales and crops.
_base_ = "mask_rcnn_swin_t_3x.py"

model = dict(backbone=dict(arch="swinv2_s"))
