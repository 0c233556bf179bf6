"""Small datasets, a narrow detector, and commands run in processes that start in milliseconds."""

import json
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

from swin_det import cli
from swin_det.openmmlab.training import SwinRunner
from tests.openmmlab.training.fault_injection import FaultInjectionHook

# Commands are forked from one server process that has done the imports.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "swin_det.cli.train",
        "swin_det.apis.train",
        "swin_det.apis.test",
        "swin_det.openmmlab.models.backbone",
        "swin_det.openmmlab.models",
        "matplotlib.figure",
        "torch._dynamo",
    ]
)
TIMEOUT_SECONDS = 600  # seconds; reaching it means that the command hangs

NARROW_CONFIG = """
_base_ = "swin_det::quickstart.py"
model = dict(
    backbone=dict(embed_dims=8, depths=(2, 2, 2, 2), num_heads=(1, 1, 2, 2), drop_path_rate=0.2),
    neck=dict(out_channels=16),
    rpn_head=dict(in_channels=16, feat_channels=16, anchor_generator=dict(scales=[5])),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=16),
        bbox_head=dict(in_channels=16, fc_out_channels=32),
        mask_roi_extractor=dict(out_channels=16),
        mask_head=dict(in_channels=16, conv_out_channels=16, num_convs=1),
    ),
    train_cfg=dict(rpn_proposal=dict(max_per_img=30), rcnn=dict(sampler=dict(num=24))),
    test_cfg=dict(rpn=dict(max_per_img=20), rcnn=dict(max_per_img=10)),
)
optim_wrapper = dict(optimizer=dict(lr=4e-3))
train_cfg = dict(val_interval=1)
"""
_COLORS = [(230, 40, 40), (40, 230, 40), (40, 40, 230), (230, 230, 40)]


def write_dataset(root, classes=("red", "green"), masks=True, train=8, val=5):
    """Rectangles on images of mixed shapes. The first training image has none."""
    rng = np.random.default_rng(0)
    (root / "images").mkdir(parents=True)
    for split, count in (("train", train), ("val", val)):
        images, annotations = [], []
        for number in range(count):
            width, height = (int(side) for side in rng.integers(48, 80, 2))
            image = Image.fromarray(rng.integers(0, 40, (height, width, 3), dtype=np.uint8))
            name = f"{split}_{number}.png"
            images.append(dict(id=number + 1, file_name=name, width=width, height=height))
            if number or split == "val":
                x, y, w, h = (int(n) for n in (*rng.integers(2, 16, 2), *rng.integers(20, 30, 2)))
                label = number % len(classes)
                ImageDraw.Draw(image).rectangle([x, y, x + w - 1, y + h - 1], _COLORS[label % 4])
                polygons = [[x, y, x + w, y, x + w, y + h, x, y + h]] if masks else []
                entry = dict(image_id=number + 1, category_id=10 * label + 3, bbox=[x, y, w, h])
                annotations.append(dict(entry, id=number + 1, segmentation=polygons))
            image.save(root / "images" / name)
        categories = [dict(id=10 * n + 3, name=name) for n, name in enumerate(classes)]
        content = dict(images=images, annotations=annotations, categories=categories)
        (root / f"{split}.json").write_text(json.dumps(content))
    return root


@dataclass(frozen=True)
class CommandResult:
    status: int
    out: str
    err: str

    def assert_success(self):
        assert (self.status, self.err) == (0, ""), self.out + self.err
        return self

    def assert_error(self, *messages):
        assert self.status == 1, self.out + self.err
        assert "Traceback" not in self.err
        for message in messages:
            assert message in self.err
        return self


class Command:
    """`swin-det ARGV...`, or a script, in a process group of its own."""

    def __init__(self, *argv, cwd, env=None):
        self._logs = Path(tempfile.mkdtemp(dir=cwd))
        hooks = [word for word in argv if isinstance(word, FaultInjectionHook)]
        text_arguments = [str(word) for word in argv if word not in hooks]
        arguments = (text_arguments, hooks, str(cwd), env or {}, self._logs)
        self._process = _CONTEXT.Process(target=_run, args=arguments)
        self._process.start()
        self.pid = self._process.pid

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            assert self._process.is_alive(), self.finish()
            assert time.monotonic() < deadline
            time.sleep(0.002)

    def finish(self):
        self._process.join(TIMEOUT_SECONDS)
        if self._process.is_alive():
            self._process.kill()
            raise AssertionError("the command hangs")
        out, err = ((self._logs / name).read_text(encoding="utf-8") for name in ("out", "err"))
        return CommandResult(self._process.exitcode, out, err)


def _run(argv, hooks, cwd, env, logs):
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # even if pytest runs under nohup
    os.chdir(cwd)
    os.environ.update(env)
    torch.set_num_threads(1)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(logs / name, os.O_WRONLY | os.O_CREAT), descriptor)
    multiprocessing.set_start_method("fork", force=True)
    SwinRunner.register_hooks = _with_hooks(SwinRunner.register_hooks, hooks)
    if argv[0].endswith(".py"):
        import runpy

        sys.argv = argv
        runpy.run_path(argv[0], run_name="__main__")
    else:
        sys.exit(cli.main(argv))


def _with_hooks(register_hooks, hooks):
    """Added outside the config, so that a resumed run does not inherit them."""
    return lambda runner, default, custom: register_hooks(
        runner, default, [*(custom or []), *hooks]
    )


class Project:
    """A directory with a dataset and a narrow config, as a user would have it."""

    def __init__(self, root, **dataset):
        self.root = root
        self.data = write_dataset(root / "data", **dataset)
        self.config = root / "narrow.py"
        self.config.write_text(NARROW_CONFIG)
        self.work_dir = root / "run"

    def configure(self, text):
        self.config.write_text(f"{self.config.read_text()}\n{text}\n")

    def start(self, *flags, work_dir=None, env=None):
        default_flags = [
            "--data",
            self.data,
            "--image-size",
            64,
            "--work-dir",
            work_dir or self.work_dir,
        ]
        return Command("train", self.config, *default_flags, *flags, cwd=self.root, env=env)

    def train(self, *flags, **options):
        return self.start(*flags, **options).finish()

    def train_ranks(self, *flags):
        return [
            rank.finish() for rank in [self.start(*flags, env=env) for env in make_two_rank_envs()]
        ]

    def command(self, *argv, env=None):
        return Command(*argv, cwd=self.root, env=env).finish()

    def list_checkpoints(self, work_dir=None):
        return sorted(
            path.name for path in (work_dir or self.work_dir).iterdir() if ".pth" in path.name
        )


def inject_fault(action, step, *options, rank=0):
    """Return command arguments that call the hook's `action` before `step`, counted from 1."""
    return [
        FaultInjectionHook(action, step, rank),
        *(["--cfg-options", *options] if options else []),
    ]


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def make_two_rank_envs():
    """The environments that torchrun would give."""
    shared = dict(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(find_free_port()))
    shared.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    return [dict(shared, RANK=str(rank), LOCAL_RANK=str(rank)) for rank in range(2)]


def load_checkpoint(path):
    """By PyTorch's own safe loader, with nothing added to its allow-list."""
    return torch.load(path, weights_only=True)


def read_metrics(work_dir):
    return json.loads((work_dir / "metrics.json").read_text())


def read_scores(work_dir):
    return {key: value for key, value in read_metrics(work_dir).items() if key.startswith("coco/")}


def assert_same_weights(first, second):
    first, second = (load_checkpoint(path)["state_dict"] for path in (first, second))
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []
