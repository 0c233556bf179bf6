"""mmdet 3.3.0's `SSDHead` cannot predict: its base class reads a `loss_cls` that it lacks."""

import functools
import sys
from typing import Any


def patch_ssd_head() -> None:
    """Give each instance a `loss_cls` of None. A class attribute would hide a subclass's module."""
    head_type = sys.modules["mmdet.models.dense_heads.ssd_head"].SSDHead
    original = head_type.__init__

    @functools.wraps(original)
    def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self.loss_cls = getattr(self, "loss_cls", None)

    head_type.__init__ = initialize
