"""`import swin_det` has no side effects beyond plugging into MMDetection."""

from tests.openmmlab.detectors import run_python

WITHOUT_OPENMMLAB = """
import sys
sys.modules.update(mmdet=None, mmengine=None, mmcv=None, cv2=None)  # Importing these now fails.
import swin_det
assert not {"torch", "timm", "huggingface_hub"} & set(sys.modules)
import torch
print(swin_det.SwinBackbone(embed_dims=6)(torch.ones(1, 3, 9, 9))[0].shape)
"""

# mmdet.models cannot be imported with no mmcv._ext at all, so the first run gets an empty one. The
# losses of RetinaNet on CPU call none of its ops.
STOCK_MODEL_BEFORE_AND_AFTER = """
import sys, types
empty = sys.modules["mmcv._ext"] = types.ModuleType("mmcv._ext")
empty.__spec__, empty.__file__ = types.__spec__, types.__file__
empty.__getattr__ = lambda name: None
import mmdet.datasets, mmdet.models, torch
from mmdet.registry import MODELS
from mmdet.testing import demo_mm_inputs
from mmengine import Config
from mmengine.registry import init_default_scope
init_default_scope("mmdet")
assert "swin_det" not in sys.modules

def compute_losses():
    torch.manual_seed(0)
    name = "/.mim/configs/swin/retinanet_swin-t-p4-w7_fpn_1x_coco.py"
    config = Config.fromfile(mmdet.__path__[0] + name).model
    config.backbone.update(embed_dims=6)
    config.neck.in_channels = [12, 24, 48]
    model = MODELS.build(config)
    data = model.data_preprocessor(demo_mm_inputs(1, (3, 64, 64)), True)
    return model.parse_losses(model(**data, mode="loss"))[1]

def get_torch_settings():
    cudnn, cuda = torch.backends.cudnn, torch.backends.cuda
    return (
        torch.get_num_threads(), torch.get_default_dtype(), torch.get_default_device(),
        torch.is_grad_enabled(), torch.get_float32_matmul_precision(),
        torch.are_deterministic_algorithms_enabled(), torch.backends.mkldnn.enabled,
        cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32, cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(), torch.get_rng_state().tolist(),
        set(torch.serialization.get_safe_globals()), torch.load,
    )

expected, before, types_before = compute_losses(), get_torch_settings(), dict(MODELS.module_dict)
connections = []
network = ("socket.connect", "socket.getaddrinfo")
sys.addaudithook(lambda event, args: event in network and connections.append(args))

import swin_det
assert issubclass(MODELS.get("SwinBackbone"), swin_det.SwinBackbone)

assert get_torch_settings() == before
assert not connections and not torch.cuda.is_initialized()
assert types_before.items() <= MODELS.module_dict.items()
print(compute_losses() == expected and expected["loss"].item() > 0)
"""


def test_needs_no_openmmlab_and_loads_no_heavy_library():
    assert run_python("-c", WITHOUT_OPENMMLAB) == "torch.Size([1, 6, 3, 3])\n"


def test_import_has_no_side_effects():
    assert run_python("-c", STOCK_MODEL_BEFORE_AND_AFTER).endswith("True\n")
