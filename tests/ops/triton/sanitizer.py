"""Launches every kernel once or more on a GPU, for NVIDIA's compute-sanitizer to watch."""

import torch

from swin_det import SwinBackbone
from tests.ops.triton import detection_checks


def main():
    for arch, window in (("swin_t", 7), ("swinv2_t", 12)):
        model = SwinBackbone(arch, depths=(2, 1), window_size=window).cuda()
        with torch.autocast("cuda", torch.bfloat16):
            maps = model(torch.randn(2, 3, 67, 101, device="cuda"))
        sum(x.sum() for x in maps).backward()
        assert model.attention_path("cuda") == "triton"
    detection_checks.passes_first_use_checks("cuda")
    detection_checks.suppresses_as_torchvision("cuda", 300, True)
    detection_checks.aligns_as_torchvision("cuda", torch.float32, 0)
    detection_checks.survives_diverged_boxes("cuda")
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
