"""mmengine's Runner, loops and hooks as swin-det uses them. Importing this registers them."""

from swin_det.openmmlab.training.checkpoint_hook import SwinCheckpointHook
from swin_det.openmmlab.training.optimizer import SwinAmpOptimWrapper
from swin_det.openmmlab.training.runner import SwinRunner

__all__ = ["SwinAmpOptimWrapper", "SwinCheckpointHook", "SwinRunner"]
