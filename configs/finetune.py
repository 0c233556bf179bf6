# Mask R-CNN on Swin-T, for a dataset of your own: swin-det train finetune.py --data DIR
# Each "auto" is chosen to suit the dataset and the device. A flag or a value of yours replaces it.
_base_ = "mask_rcnn_swin_t.py"

# Start from the COCO detector with this backbone, unless you set `pretrained` or `load_from`.
# Without a matching or reachable one, start from ImageNet weights.
prefer_coco_weights = True
# Do not train the first stage, which is the costliest, if it is pretrained and the images are RGB.
freeze_first_stage = True

# The limits on proposals and RoIs suit a few objects an image. Unless you set them, they rise with
# crowded images. A short run underfits, so it trains on more positives and drops no blocks.
limits_follow_data = True
model = dict(
    backbone=dict(drop_path_rate=0.0),
    rpn_head=dict(loss_bbox=dict(loss_weight=3.0)),
    train_cfg=dict(
        rpn=dict(assigner=dict(pos_iou_thr=0.5)),
        rpn_proposal=dict(max_per_img=300),
        rcnn=dict(sampler=dict(num=128, pos_fraction=0.5), max_mask_rois=24),
    ),
    test_cfg=dict(rpn=dict(max_per_img=200)),
)

train_dataloader = dict(batch_size="auto", dataset=dict(filter_cfg=None))
val_dataloader = _base_.val_dataloader
test_dataloader = _base_.test_dataloader
train_dataloader["dataset"]["pipeline"] = _base_.train_dataloader.dataset.pipeline
train_dataloader["dataset"]["pipeline"][2]["scale"] = "auto"
val_dataloader["dataset"]["pipeline"][1]["scale"] = "auto"
test_dataloader["dataset"]["pipeline"][1]["scale"] = "auto"

train_cfg = dict(max_epochs="auto", val_interval="auto")
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, begin=0, end=250),
    dict(
        type="CosineAnnealingLR",
        begin="50%",
        end="100%",
        eta_min_ratio=0.01,
        convert_to_iter_based=True,
    ),
]

optim_wrapper = dict(
    # Without these two, the first steps' large gradients would shrink AdamW's later steps.
    optimizer=dict(lr=2.5e-4, betas=(0.9, 0.99)),
    clip_grad=dict(max_norm=1.0),
    # The prediction layers start near zero, and the box head's first layer has 12,544 inputs.
    paramwise_cfg=dict(
        custom_keys={
            "rpn_cls": dict(lr_mult=3.0),
            "rpn_reg": dict(lr_mult=3.0),
            "fc_cls": dict(lr_mult=3.0),
            "fc_reg": dict(lr_mult=3.0),
            "conv_logits": dict(lr_mult=3.0),
            "shared_fcs.0": dict(lr_mult=0.5),
        }
    ),
)
# Pretrained weights tolerate little more, so the learning rate grows as batch_size ** 0.25.
auto_scale_lr = dict(enable=True, base_batch_size=2, power=0.25, recipe_lr=2.5e-4)
amp = "auto"  # Mixed precision on a GPU. --no-amp turns it off.

default_hooks = dict(checkpoint=dict(interval="auto", max_keep_ckpts=1))
