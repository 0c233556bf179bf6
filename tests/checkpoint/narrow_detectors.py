"""Narrow detectors from swin-det and mmdet configs, and the checkpoints that mmengine saves."""

from pathlib import Path

import torch
from mmengine import Config, DefaultScope

from swin_det.openmmlab.config.load import load_config
from tests.checkpoint.helpers import SHAPE, randomize_parameters

STOCK_MASK_RCNN = "swin/mask-rcnn_swin-t-p4-w7_fpn_1x_coco.py"
NAMES = ("date", "fig", "hazelnut")
_NARROW_CHANNELS = {256: 16, 1024: 32}


def load_stock_config(name=STOCK_MASK_RCNN):
    import mmdet

    return Config.fromfile(Path(mmdet.__file__).parent / ".mim" / "configs" / name)


def build_narrow_config(config, classes=3, side=128):
    config = load_config(config) if isinstance(config, str) else config
    config = Config(config.to_dict())
    _narrow_channels(config.model, classes)
    config.model.backbone.update(SHAPE, init_cfg=None)
    if config.model.neck.in_channels != "auto":
        config.model.neck.in_channels = [8, 16, 32, 64]
    if "rpn" in config.model.test_cfg:
        config.model.test_cfg.rpn.update(nms_pre=100, max_per_img=60)
        config.model.test_cfg.rcnn.max_per_img = 12
    config.test_dataloader.dataset.pipeline[1].scale = (side, side * 3 // 4)
    return config


def _narrow_channels(node, classes):
    for child in node if isinstance(node, list) else node.values():
        if isinstance(child, dict | list):
            _narrow_channels(child, classes)
    if isinstance(node, dict):
        node.pop("_scope_", None)
        for key, value in node.items():
            if key.endswith("channels") and isinstance(value, int):
                node[key] = _NARROW_CHANNELS.get(value, value)
        if "num_classes" in node:
            node["num_classes"] = classes


def build_detector(config, seed=0):
    from mmdet.registry import MODELS
    from mmengine.model import revert_sync_batchnorm

    with DefaultScope.overwrite_default_scope("mmdet"):
        model = randomize_parameters(revert_sync_batchnorm(MODELS.build(config.model)), seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".rpn_reg." in f".{name}":  # Or most proposals would lie outside the image.
                parameter *= 0.1
            # Or every RoI would get one class, and a mask that is all full or all empty.
            if name.startswith("roi_head.") and name.endswith("bias"):
                parameter *= 0.01
            elif name.startswith("roi_head.") and parameter.ndim > 1 and "fc_reg" not in name:
                parameter.copy_(1.5 * (parameter - parameter.mean(1, keepdim=True)))
    return model


def save_as_stock_runner(model, directory, classes=NAMES):
    """With the logs and the config text that a real training run pickles."""
    from mmengine.runner import Runner

    dataset = torch.utils.data.TensorDataset(torch.zeros(1))
    dataset.metainfo = {"classes": classes}
    runner = Runner(
        model,
        work_dir=str(directory),
        train_dataloader=torch.utils.data.DataLoader(dataset),
        train_cfg=dict(by_epoch=True, max_epochs=1),
        optim_wrapper=dict(optimizer=dict(type="AdamW")),
        default_scope="mmdet",
        log_level="ERROR",
    )
    runner.message_hub.update_scalar("train/loss", 1.0)
    runner.save_checkpoint(str(directory), "epoch_1.pth", save_optimizer=False)
    return directory / "epoch_1.pth"
