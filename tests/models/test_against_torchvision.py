import pytest
import torch
from torchvision.models import swin_transformer as swin

from swin_det import SwinBackbone
from swin_det.checkpoint.layouts import convert_state_dict
from tests.models.helpers import assert_results_close, compute_results, make_images
from tests.reference import randomize_parameters


# torchvision drops the shift on a map no larger than the window, so these sizes avoid one.
@pytest.mark.parametrize(
    ("width", "window", "size"), [(96, 8, (288, 324)), (12, 3, (132, 100)), (12, 4, (256, 256))]
)
def test_v2_features_and_gradients_match(tmp_path, width, window, size):
    depths, heads = [2, 2, 6, 2], [3, 6, 12, 24]
    v2 = dict(block=swin.SwinTransformerBlockV2, downsample_layer=swin.PatchMergingV2)
    peer = swin.SwinTransformer(
        [4, 4], width, depths, heads, [window] * 2, stochastic_depth_prob=0, **v2
    )
    torch.save(randomize_parameters(peer).state_dict(), tmp_path / "v2.pth")
    options = dict(embed_dims=width, window_size=window, drop_path_rate=0, out_indices=(3,))
    model = SwinBackbone("swinv2_t", pretrained=tmp_path / "v2.pth", **options)

    def last_map(images):
        return [peer.permute(peer.norm(peer.features(images)))]

    # These weights amplify rounding, and float64 tells that from a fault.
    images = make_images(1, 3, *size).double()
    results = compute_results(peer.double(), images, last_map)
    expected = {name: results.pop(name) for name in ("map 0", "images")} | convert_state_dict(
        results
    )[1]
    assert_results_close(compute_results(model.double(), images), expected, 1e-5)
