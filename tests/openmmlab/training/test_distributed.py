import json
import os
import pickle
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.registry import DefaultScope

from tests.openmmlab.training.helpers import (
    TIMEOUT_SECONDS,
    Command,
    assert_same_weights,
    find_free_port,
    inject_fault,
    make_two_rank_envs,
    read_scores,
)

TRAIN_SCRIPT = Path(__file__).parents[3] / "tools" / "train.py"
# Every way in which a step can leave parameters unused. One training image has no instances.
SPARSE_MODEL = """
model["backbone"].update(frozen_stages=1, with_cp=True, drop_path_rate=0.7)
model["neck"].update(start_level=1)
model["rpn_head"]["anchor_generator"].update(strides=[8, 16, 32, 64, 128])
"""


def compute_gradients(model, recorded_step):
    weights, batch, (python_state, numpy_state, torch_state) = recorded_step
    model.load_state_dict(weights)
    model.zero_grad()
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    torch.set_rng_state(torch_state)
    losses = model(**model.data_preprocessor(batch, True), mode="loss")
    model.parse_losses(losses)[0].backward()
    trained = ((name, p) for name, p in model.named_parameters() if p.requires_grad)
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trained}


def test_two_ranks_average_the_gradients_of_their_batches(project):
    project.configure("optim_wrapper.update(clip_grad=None)")  # It would rescale the gradients.
    project.configure(SPARSE_MODEL)
    flags = ["--epochs", 1, "--batch-size", 1, *inject_fault("record_step", "all", rank="all")]
    for rank in project.train_ranks(*flags):
        rank.assert_success()

    with DefaultScope.overwrite_default_scope("mmdet"):
        model = MODELS.build(Config.fromfile(project.work_dir / "narrow.py").model).train()
    images = []
    for step in range(4):
        steps, reduced = (
            [
                torch.load(project.root / f"{prefix}{step}_rank{n}.pt", weights_only=False)
                for n in (0, 1)
            ]
            for prefix in ("step", "gradients")
        )
        images += [batch["data_samples"][0].img_id for _, batch, _ in steps]
        first, second = (compute_gradients(model, recorded) for recorded in steps)
        for name in first:
            mean = (first[name] + second[name]) / 2
            torch.testing.assert_close(reduced[0][name], mean, rtol=1e-4, atol=1e-6)
            assert torch.equal(reduced[0][name], reduced[1][name])
    assert sorted(images) == list(range(1, 9))


def test_a_signal_to_one_rank_stops_both_and_they_resume_exactly(project):
    project.configure("model['neck'].update(norm_cfg=dict(type='SyncBN'))")
    whole = project.root / "whole"
    for rank in [project.start(work_dir=whole, env=env) for env in make_two_rank_envs()]:
        rank.finish().assert_success()
    stopped = project.train_ranks(*inject_fault("send_sigterm", 3, rank=1))
    assert [rank.status for rank in stopped] == [143, 143]
    first, second = (rank.assert_success() for rank in project.train_ranks("--resume"))
    assert "× 2 ranks" in first.out
    assert second.out == ""
    assert_same_weights(project.work_dir / "epoch_2.pth", whole / "epoch_2.pth")


def test_two_ranks_test_as_one_process_does(project):
    project.train("--epochs", 1).assert_success()
    argv = ["test", project.config, project.work_dir, "--data", project.data, "--work-dir"]
    actual = {}
    for name, envs in (("one", [None]), ("two", make_two_rank_envs())):
        out = ["--out", project.root / f"{name}.pkl"]
        for rank in [Command(*argv, name, *out, cwd=project.root, env=env) for env in envs]:
            rank.finish().assert_success()
        samples = pickle.loads(out[1].read_bytes())
        actual[name] = [(s["img_id"], s["pred_instances"]["bboxes"].tolist()) for s in samples]
    assert [image for image, _ in actual["two"]] == [1, 2, 3, 4, 5]
    assert actual["two"] == actual["one"]
    assert read_scores(project.root / "two") == read_scores(project.root / "one")


def test_two_torchrun_nodes_evaluate_as_one_process_does(project):
    rendezvous = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", find_free_port()]
    flags = [
        "--data",
        project.data,
        "--image-size",
        64,
        "--epochs",
        25,
        "--work-dir",
        project.work_dir,
    ]
    flags += ["--cfg-options", "train_cfg.val_interval=25", "default_hooks.checkpoint.interval=25"]
    flags += [f"val_evaluator.outfile_prefix={project.root / 'ranks'}"]
    nodes = []
    for node in range(2):
        argv = ["-m", "torch.distributed.run", *rendezvous, "--node-rank", node, TRAIN_SCRIPT]
        argv = [sys.executable, *map(str, [*argv, project.config, *flags])]
        env = dict(os.environ, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
        nodes.append(subprocess.Popen(argv, cwd=project.root, env=env))
    assert [node.wait(TIMEOUT_SECONDS) for node in nodes] == [0, 0]

    alone = project.root / "alone"
    flags = ["--data", project.data, "--work-dir", alone]
    flags += ["--cfg-options", f"test_evaluator.outfile_prefix={alone / 'results'}"]
    project.command(
        "test", project.config, project.work_dir / "epoch_25.pth", *flags
    ).assert_success()
    assert read_scores(alone)["coco/bbox_mAP"] > 0
    assert read_scores(project.work_dir) == pytest.approx(read_scores(alone), abs=1e-9)
    together, single = (
        json.loads(path.read_text())
        for path in (project.root / "ranks.bbox.json", alone / "results.bbox.json")
    )
    assert together == single
    assert {entry["image_id"] for entry in together} == {1, 2, 3, 4, 5}
    assert not (project.root / ".dist_test").exists()


def test_activation_checkpointing_on_two_slurm_ranks(project):
    project.configure("activation_checkpointing = ['backbone', 'neck']")
    commands = []
    for env in make_two_rank_envs():
        env.update(SLURM_PROCID=env.pop("RANK"), SLURM_NTASKS=env.pop("WORLD_SIZE"))
        commands.append(project.start("--epochs", 1, "--launcher", "slurm", env=env))
    first, _ = (command.finish().assert_success() for command in commands)
    assert "× 2 ranks" in first.out
