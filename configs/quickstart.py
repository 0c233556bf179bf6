# The full Swin-T under narrow heads, from scratch, on shapes that it generates. Needs no download.
_base_ = "finetune.py"

width = 64
model = dict(
    backbone=dict(pretrained=None),
    neck=dict(out_channels=width),
    rpn_head=dict(in_channels=width, feat_channels=width),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=width),
        bbox_head=dict(in_channels=width, fc_out_channels=256),
        mask_roi_extractor=dict(out_channels=width),
        mask_head=dict(in_channels=width, conv_out_channels=width, num_convs=2),
    ),
    train_cfg=dict(
        rpn_proposal=dict(nms_pre=200, max_per_img=100), rcnn=dict(sampler=dict(num=64))
    ),
    test_cfg=dict(rpn=dict(nms_pre=200, max_per_img=50)),
)

data_root = "work_dirs/shapes"
shapes = dict(type="SwinShapesDataset", data_root=data_root, data_prefix=dict(img="images"))
train_dataloader = _base_.train_dataloader
train_dataloader.update(batch_size=2, dataset=dict(shapes, ann_file="annotations/train.json"))
train_dataloader["dataset"]["pipeline"][2]["scale"] = (128, 128)
val_dataloader = _base_.val_dataloader
val_dataloader.update(dataset=dict(shapes, ann_file="annotations/val.json"))
val_dataloader["dataset"]["pipeline"][1]["scale"] = (128, 128)
val_evaluator = dict(ann_file=f"{data_root}/annotations/val.json")
test_dataloader = val_dataloader
test_evaluator = val_evaluator

train_cfg = dict(max_epochs=2)
optim_wrapper = dict(optimizer=dict(lr=5e-4))
randomness = dict(seed=0)
