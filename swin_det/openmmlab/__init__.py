"""The integration with OpenMMLab. Only this package imports it, and this file does not."""

from swin_det.openmmlab.compat import install_patches
from swin_det.openmmlab.compat.import_hooks import call_after_import


def install_import_hooks() -> None:
    """Patch and extend each OpenMMLab module as soon as the program imports it."""
    install_patches()
    call_after_import("mmdet.registry", f"{__name__}.registration:extend_registries")
