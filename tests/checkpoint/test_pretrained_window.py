"""V2's pretrained window comes from the file, its metadata or the user, and is never guessed."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from swin_det.checkpoint.pretrained_window import resolve_pretrained_windows
from swin_det.errors import CheckpointError
from tests.checkpoint.helpers import (
    assert_close,
    build_backbone,
    build_classifier,
    build_timm_classifier,
    build_transformers_model,
    generate_batch,
    save_checkpoint,
    to_original_layout,
)

TRAINED = dict(window_size=8, img_size=128)  # The last stage's map is 4×4.


@given(st.integers(2, 24), st.integers(2, 24), st.sampled_from([torch.float32, torch.float16]))
def test_window_is_recovered_from_timms_coordinates(window, trained, dtype):
    from timm.models.swin_transformer_v2 import WindowAttention

    attention = WindowAttention(2, (window, window), 1, pretrained_window_size=(trained, trained))
    table = attention.relative_coords_table.to(dtype)
    weights = {"stages.0.blocks.0.attn.w_msa.relative_coords_table": table}
    assert resolve_pretrained_windows(weights, 1, None, None) == (trained,)


@pytest.mark.parametrize(
    ("name", "side", "expected"),
    [
        ("swinv2_tiny_window8_256", 256, (8, 8, 8, 8)),
        ("swinv2_small_window16_256", 256, (16, 16, 16, 8)),
        ("swinv2_base_window12_192", 192, (12, 12, 12, 6)),
        ("swinv2_base_window12to16_192to256", 256, (12, 12, 12, 6)),
        ("swinv2_large_window12to24_192to384", 384, (12, 12, 12, 6)),
    ],
)
def test_windows_of_timms_published_repositories(name, side, expected, tmp_path):
    config = {"architecture": name, "pretrained_cfg": {"input_size": [3, side, side]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert resolve_pretrained_windows({}, 4, tmp_path / "model.safetensors", None) == expected
    with pytest.raises(CheckpointError):  # That config.json does not describe another file.
        resolve_pretrained_windows({}, 4, tmp_path / "other.pth", None)


@pytest.mark.parametrize("window", [8, 16])
def test_logits_match_timm_at_the_trained_and_another_window(window, tmp_path):
    path = save_checkpoint(
        to_original_layout(build_timm_classifier(2, **TRAINED)), tmp_path / "w.pth"
    )
    side = 16 * window
    reference = build_timm_classifier(
        2, window_size=window, img_size=side, pretrained_window_sizes=(8, 8, 8, 4)
    )
    actual = build_classifier(2, window_size=window, pretrained=path)
    assert_close(actual(generate_batch(side)), reference(generate_batch(side)))


@pytest.mark.parametrize("window", [8, 16])
def test_logits_match_transformers_at_the_trained_and_another_window(window, tmp_path):
    name, side = "Swinv2ForImageClassification", 16 * window
    build_transformers_model(name, window_size=8, image_size=128).save_pretrained(
        tmp_path / "first"
    )
    reference = build_transformers_model(
        name, window_size=window, image_size=side, pretrained_window_sizes=[8, 8, 8, 4]
    )
    reference.save_pretrained(tmp_path / "second")
    for directory in ("first", "second"):
        actual = build_classifier(2, window_size=window, pretrained=tmp_path / directory)
        assert_close(actual(generate_batch(side)), reference(generate_batch(side)).logits)


def test_plain_state_dict_requires_pretrained_window_sizes(tmp_path):
    reference = build_timm_classifier(2, **TRAINED)
    path = save_checkpoint(reference.state_dict(), tmp_path / "w.pth")
    with pytest.raises(CheckpointError, match="Set the backbone's pretrained_window_sizes"):
        build_classifier(2, window_size=8, pretrained=path)
    with_option = build_classifier(
        2, window_size=8, pretrained=path, pretrained_window_sizes=(8, 8, 8, 4)
    )
    reloaded = build_classifier(
        2, window_size=8, pretrained=save_checkpoint(with_option.state_dict(), path)
    )
    assert_close(reloaded(generate_batch(128)), reference(generate_batch(128)))


def test_option_that_contradicts_the_file_is_refused(tmp_path):
    path = save_checkpoint(
        to_original_layout(build_timm_classifier(2, **TRAINED)), tmp_path / "w.pth"
    )
    with pytest.raises(CheckpointError, match=r"trained with windows \(8, 8, 8, 4\)"):
        build_backbone(2, pretrained=path, pretrained_window_sizes=(8, 8, 8, 8))
