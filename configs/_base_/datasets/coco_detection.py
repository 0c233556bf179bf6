# COCO 2017 without masks, at a fixed scale.
_base_ = "coco_instance.py"

_base_.train_dataloader.dataset.pipeline[1].with_mask = False
_base_.val_dataloader.dataset.pipeline[2].with_mask = False
_base_.test_dataloader.dataset.pipeline[2].with_mask = False
val_evaluator = test_evaluator = dict(metric=["bbox"])
