default_scope = "mmdet"
custom_imports = dict(imports=["swin_det"])
# mmdet's own train.py and test.py honor this too.
runner_type = "swin_det.openmmlab.training.SwinRunner"

default_hooks = dict(
    logger=dict(type="LoggerHook", interval=50),
    checkpoint=dict(
        type="SwinCheckpointHook", interval=1, minutes=5, max_keep_ckpts=3, save_best="auto"
    ),
    visualization=dict(type="DetVisualizationHook"),
)

env_cfg = dict(
    cudnn_benchmark=False,
    mp_cfg=dict(mp_start_method="fork", opencv_num_threads=0),
    dist_cfg=dict(backend="nccl"),  # gloo is used where there is no GPU
)

visualizer = dict(type="DetLocalVisualizer", vis_backends=[dict(type="LocalVisBackend")])
log_processor = dict(type="LogProcessor", window_size=50, by_epoch=True)
log_level = "INFO"

load_from = None
resume = False
