# This form works under any launcher. `swin-det train` also takes "swin_det::quickstart.py".
_base_ = [__import__("swin_det").config_path("quickstart.py")]

custom_imports = dict(imports=["swin_det", "gated_fpn"])

model = dict(backbone=dict(frozen_stages=1), neck=dict(type="GatedFPN"))
