import cv2
import numpy as np
import torch

from tests.checkpoint.narrow_detectors import NAMES, build_detector, build_narrow_config

CATEGORY_IDS = (7, 2, 40)


def save_run(directory, config):
    config = build_narrow_config(config) if isinstance(config, str) else config
    meta = dict(
        format_version=1,
        dataset_meta=dict(classes=list(NAMES), category_ids=list(CATEGORY_IDS)),
        config=config.to_dict(),
    )
    # Restoring must never read these.
    meta["config"]["model"]["backbone"]["pretrained"] = "absent.pth"
    directory.mkdir(exist_ok=True)
    weights = _balance_class_logits(build_detector(config)).state_dict()
    torch.save(dict(meta=meta, state_dict=weights), directory / "epoch_1.pth")
    return directory


@torch.no_grad()
def _balance_class_logits(model):
    """Random weights would give nearly every RoI the same class."""
    from mmdet.structures import DetDataSample

    def center_logits(layer, _, logits):
        layer.bias -= logits.mean(0)

    for name, layer in model.named_modules():
        if name.endswith("fc_cls"):
            layer.register_forward_hook(center_logits)
    sizes = dict(img_shape=(90, 120), ori_shape=(90, 120), scale_factor=(1, 1))
    image = torch.from_numpy(generate_image()).permute(2, 0, 1)
    model.test_step(dict(inputs=[image], data_samples=[DetDataSample(metainfo=sizes)]))
    return model


def generate_image(height=90, width=120, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
    return cv2.resize(coarse, (width, height))


def assert_equal_detections(actual, reference):
    assert len(reference) > 0
    origin = dict(file_name="", exif_orientation=1)
    assert actual.to_coco(**origin) == reference.to_coco(**origin)
