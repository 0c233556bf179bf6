"""`type='SwinBackbone'`: the backbone under mmengine's rules for initialization."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmdet.registry import MODELS
from mmengine.logging import MMLogger

from swin_det import models
from swin_det.models.config import InitConfig, WeightsSource, resolve_weights_source

logger = logging.getLogger(__name__)


@MODELS.register_module()
class SwinBackbone(models.SwinBackbone):
    """Reads its pretrained weights in `init_weights()`, which only training calls.

    A detector restored from a checkpoint therefore never reads or downloads them.
    """

    def __init__(
        self,
        arch: str = "swin_t",
        *,
        pretrained: WeightsSource | None = None,
        init_cfg: InitConfig = None,
        **options: Any,
    ) -> None:
        super().__init__(arch, **options)
        self.pretrained = resolve_weights_source(pretrained, init_cfg)
        self.is_init = False

    def init_weights(self) -> None:
        """Load the pretrained weights, once. The constructor has drawn the random ones."""
        if self.is_init:
            return
        with _log_to_mmengine():
            if self.pretrained is None:
                logger.info("No pretrained weights are read for %s.", self.architecture.name)
            else:
                self.load_pretrained(self.pretrained)
            self.log_attention_path()
        self.is_init = True

    def log_attention_path(self) -> None:
        device = next(self.parameters()).device
        logger.info("Window attention on %s: %s path.", device, self.attention_path(device))


class _MMEngineHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        MMLogger.get_current_instance().log(record.levelno, record.getMessage())


@contextmanager
def _log_to_mmengine() -> Iterator[None]:
    """Forward the package's log to mmengine's, if a foreign launcher left it with no handler."""
    package_logger = logging.getLogger("swin_det")
    if package_logger.handlers:
        yield
        return
    handler, level = _MMEngineHandler(), package_logger.level
    package_logger.addHandler(handler)
    package_logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        package_logger.removeHandler(handler)
        package_logger.setLevel(level)
