# Mask R-CNN on Swin-S, 36 epochs of COCO with scales and crops.
_base_ = "mask_rcnn_swin_t_3x.py"

model = dict(backbone=dict(arch="swin_s"))
