# Cascade Mask R-CNN on Swin-B with window 12, 36 epochs of COCO with scales and crops.
_base_ = "cascade_mask_rcnn_swin_b_3x.py"

model = dict(backbone=dict(window_size=12))
