"""The architectures, their published weights and detectors, and the shipped configs."""

import os
from dataclasses import dataclass
from pathlib import Path

from swin_det.errors import ConfigError, format_suggestion


@dataclass(frozen=True)
class Architecture:
    """The hyperparameters of a Swin model. `name` is the `ARCHITECTURES` key it derives from."""

    name: str
    version: int
    embed_dims: int
    depths: tuple[int, ...]
    num_heads: tuple[int, ...]
    window_size: int

    def shares_stages_with(self, other: "Architecture") -> bool:
        """Return whether the stages that both models have match, ignoring the window size."""
        num_stages = min(len(self.depths), len(other.depths))
        return self._get_signature(num_stages) == other._get_signature(num_stages)

    def describe(self) -> str:
        """Return the name of the matching `ARCHITECTURES` entry, or else the hyperparameters."""
        for entry in ARCHITECTURES.values():
            if entry._get_signature() == self._get_signature():
                return entry.name
        return (
            f"a Swin V{self.version} with embed_dims={self.embed_dims}, "
            f"depths={self.depths}, num_heads={self.num_heads}"
        )

    def _get_signature(self, num_stages: int | None = None) -> tuple[object, ...]:
        return self.version, self.embed_dims, self.depths[:num_stages], self.num_heads[:num_stages]


_SIZES = {
    "t": (96, (2, 2, 6, 2), (3, 6, 12, 24)),
    "s": (96, (2, 2, 18, 2), (3, 6, 12, 24)),
    "b": (128, (2, 2, 18, 2), (4, 8, 16, 32)),
    "l": (192, (2, 2, 18, 2), (6, 12, 24, 48)),
}
ARCHITECTURES = {
    f"{family}_{size}": Architecture(f"{family}_{size}", version, *shape, window)
    for family, version, window in (("swin", 1, 7), ("swinv2", 2, 8))
    for size, shape in _SIZES.items()
}


def get_architecture(name: str) -> Architecture:
    """Return the `ARCHITECTURES` entry for `name`, or raise `ConfigError`."""
    if name not in ARCHITECTURES:
        raise ConfigError(
            f"Unknown architecture {name!r}. {format_suggestion(str(name), ARCHITECTURES)}"
        )
    return ARCHITECTURES[name]


# The Swin authors' ImageNet classifiers as timm hosts them, by architecture and trained window.
# B and L take the 22k-class pre-training where there is one.
IMAGENET_WEIGHTS = {
    "swin_t": {7: "timm/swin_tiny_patch4_window7_224.ms_in1k"},
    "swin_s": {7: "timm/swin_small_patch4_window7_224.ms_in1k"},
    "swin_b": {
        7: "timm/swin_base_patch4_window7_224.ms_in22k_ft_in1k",
        12: "timm/swin_base_patch4_window12_384.ms_in22k_ft_in1k",
    },
    "swin_l": {
        7: "timm/swin_large_patch4_window7_224.ms_in22k_ft_in1k",
        12: "timm/swin_large_patch4_window12_384.ms_in22k_ft_in1k",
    },
    "swinv2_t": {
        8: "timm/swinv2_tiny_window8_256.ms_in1k",
        16: "timm/swinv2_tiny_window16_256.ms_in1k",
    },
    "swinv2_s": {
        8: "timm/swinv2_small_window8_256.ms_in1k",
        16: "timm/swinv2_small_window16_256.ms_in1k",
    },
    "swinv2_b": {
        8: "timm/swinv2_base_window8_256.ms_in1k",
        12: "timm/swinv2_base_window12_192.ms_in22k",
        16: "timm/swinv2_base_window12to16_192to256.ms_in22k_ft_in1k",
        24: "timm/swinv2_base_window12to24_192to384.ms_in22k_ft_in1k",
    },
    "swinv2_l": {
        12: "timm/swinv2_large_window12_192.ms_in22k",
        16: "timm/swinv2_large_window12to16_192to256.ms_in22k_ft_in1k",
        24: "timm/swinv2_large_window12to24_192to384.ms_in22k_ft_in1k",
    },
}


def get_imagenet_weights(architecture: Architecture) -> str:
    """Return the hub repository for `architecture` with the nearest trained window size.

    It matches hyperparameters, not the name: mmdet's configs get Swin-L by overriding Swin-T's.
    """
    for entry in ARCHITECTURES.values():
        if entry.shares_stages_with(architecture):
            by_window = IMAGENET_WEIGHTS[entry.name]
            return by_window[min(by_window, key=lambda w: abs(w - architecture.window_size))]
    raise ConfigError(
        f"There are no public ImageNet weights for {architecture.describe()}. "
        "Set pretrained to a file of your own, or to None to train from scratch."
    )


MIRROR_VARIABLE = "SWIN_DET_MIRROR"
_MMDETECTION_URL = "https://download.openmmlab.com/mmdetection/v2.0/swin"


@dataclass(frozen=True)
class ZooDetector:
    """A published COCO detector, as MMDetection's `configs/swin/metafile.yml` lists it.

    Attributes:
        name: The name that is accepted in place of a checkpoint.
        arch: The backbone's `ARCHITECTURES` key.
        config: The shipped config with its model, normalization and test image size.
        box_ap: The publisher's box AP on COCO val2017.
        mask_ap: The publisher's mask AP on COCO val2017.
        file_name: `RECIPE_DATE_TIME-HASH.pth`, where HASH is a prefix of the file's SHA-256.
    """

    name: str
    arch: str
    config: str
    box_ap: float
    mask_ap: float
    file_name: str
    publisher: str = "MMDetection"
    license: str = "Apache-2.0"

    @property
    def hash_prefix(self) -> str:
        """The leading hexadecimal digits of the file's SHA-256."""
        return Path(self.file_name).stem.rpartition("-")[2]

    @property
    def url(self) -> str:
        """The publisher's URL, or the file name under `$SWIN_DET_MIRROR` if that is set."""
        directory_url = f"{_MMDETECTION_URL}/{self.file_name.rsplit('_', 2)[0]}"
        return f"{(os.environ.get(MIRROR_VARIABLE) or directory_url).rstrip('/')}/{self.file_name}"


# The first detector of each architecture is the one that fine-tuning starts from.
DETECTORS = {
    detector.name: detector
    for detector in (
        ZooDetector(
            name="coco-swin-t-3x",
            arch="swin_t",
            config="mask_rcnn_swin_t_3x.py",
            box_ap=46.0,
            mask_ap=41.6,
            file_name="mask_rcnn_swin-t-p4-w7_fpn_ms-crop-3x_coco_20210906_131725-bacf6f7b.pth",
        ),
        ZooDetector(
            name="coco-swin-t-3x-amp",
            arch="swin_t",
            config="mask_rcnn_swin_t_3x.py",
            box_ap=46.0,
            mask_ap=41.7,
            file_name="mask_rcnn_swin-t-p4-w7_fpn_fp16_ms-crop-3x_coco_20210908_165006-90a4008c.pth",
        ),
        ZooDetector(
            name="coco-swin-t-1x",
            arch="swin_t",
            config="mask_rcnn_swin_t.py",
            box_ap=42.7,
            mask_ap=39.3,
            file_name="mask_rcnn_swin-t-p4-w7_fpn_1x_coco_20210902_120937-9d6b7cfa.pth",
        ),
        ZooDetector(
            name="coco-swin-s-3x",
            arch="swin_s",
            config="mask_rcnn_swin_s_3x.py",
            box_ap=48.2,
            mask_ap=43.2,
            file_name="mask_rcnn_swin-s-p4-w7_fpn_fp16_ms-crop-3x_coco_20210903_104808-b92c91f1.pth",
        ),
    )
}
DETECTOR_ALIASES = {"coco": "coco-swin-t-3x"}


def find_detector(name: object) -> ZooDetector | None:
    """Return the zoo's detector with that name or alias, or None."""
    return DETECTORS.get(DETECTOR_ALIASES.get(name, name)) if isinstance(name, str) else None


_PACKAGE_DIR = Path(__file__).resolve().parent
# A wheel has the repository's top-level configs/ inside the package.
CONFIG_DIR = (
    _PACKAGE_DIR if (_PACKAGE_DIR / "configs").is_dir() else _PACKAGE_DIR.parent
) / "configs"


def list_config_names() -> list[str]:
    """Return the file names of the complete configs, without those under `_base_/`."""
    return sorted(path.name for path in CONFIG_DIR.glob("*.py"))


def config_path(name: str) -> str:
    """Return the path of a shipped config, such as `finetune.py` or `_base_/runtime.py`."""
    paths = {path.relative_to(CONFIG_DIR).as_posix(): path for path in CONFIG_DIR.rglob("*.py")}
    file_name = f"{str(name).removesuffix('.py')}.py"
    if file_name not in paths:
        choices = sorted(paths) if file_name.startswith("_base_") else list_config_names()
        raise ConfigError(
            f"No shipped config is called {name!r}. {format_suggestion(file_name, choices)}"
        )
    return str(paths[file_name])
