"""Video in `predict` and `Detector.stream`."""

import json

import numpy as np
import pytest
from PIL import Image

from swin_det.apis.predict import predict
from swin_det.apis.video import iter_frames
from swin_det.errors import DatasetError
from tests.apis.helpers import assert_equal_detections, generate_image

av = pytest.importorskip("av")


def write_video(path, frame_count, size=(90, 120), codec="mpeg4", rotation=0):
    options = dict(movflags="faststart") if path.suffix == ".mp4" else {}
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=10, height=size[0], width=size[1])
        stream.codec_context.pix_fmt = "bgr0" if codec == "ffv1" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for seed in range(frame_count):
            frame = av.VideoFrame.from_ndarray(generate_image(*size, seed), format="rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def test_stream_gives_each_frames_detections(detector, tmp_path):
    results = list(detector.stream(write_video(tmp_path / "a.mkv", 3, codec="ffv1")))
    assert [(result.frame, result.time) for result in results] == [(0, 0), (1, 0.1), (2, 0.2)]
    for seed, result in enumerate(results):
        np.testing.assert_array_equal(result.boxes, detector(generate_image(seed=seed)).boxes)


def test_stream_of_a_directory_and_of_an_endless_iterator(detector, tmp_path):
    Image.fromarray(generate_image()).save(tmp_path / "a.png")
    (result,) = detector.stream(tmp_path)
    assert result.path == tmp_path / "a.png"
    assert_equal_detections(next(detector.stream(iter(lambda: result.path, None))), result)


def test_predict_writes_frames_and_a_video(detector, tmp_path):
    inputs = (
        write_video(tmp_path / "a.mkv", 3, (91, 121), "ffv1"),
        write_video(tmp_path / "b.mp4", 2),
    )
    summary = predict(detector, inputs, tmp_path / "out", formats=["yolo"])
    entries = json.loads(summary.results_path.read_text())
    frames = sorted({(entry["image_id"], entry["file_name"], entry["frame"]) for entry in entries})
    assert frames == [(i + 1, "a.mkv", i) for i in range(3)] + [(4, "b.mp4", 0), (5, "b.mp4", 1)]
    drawn = list(iter_frames(tmp_path / "out/drawn/a.mkv.mp4"))
    assert [frame.time for frame in drawn] == pytest.approx([0, 0.1, 0.2])
    assert drawn[0].pixels.shape == (92, 122, 3) and not summary.errors
    assert len(list(iter_frames(tmp_path / "out/drawn/b.mp4"))) == 2
    assert len(list((tmp_path / "out/labels").iterdir())) == 5


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_truncated_video_keeps_its_frames(suffix, tmp_path):
    path = write_video(tmp_path / f"a{suffix}", 40)
    expected, frames = list(iter_frames(path)), []
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    with pytest.raises(DatasetError, match="is truncated or corrupt after"):
        for frame in iter_frames(path):
            frames.append(frame)
    assert 15 < len(frames) < len(expected) == 40
    np.testing.assert_array_equal(frames[-1].pixels, expected[len(frames) - 1].pixels)


@pytest.mark.parametrize(("suffix", "codec"), [(".mkv", "mpeg4"), (".mpg", "mpeg2video")])
def test_short_truncated_video_is_reported(suffix, codec, tmp_path):
    path = write_video(tmp_path / f"a{suffix}", 5, (240, 320), codec)
    assert len(list(iter_frames(path))) == 5
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(DatasetError, match="is truncated or corrupt after"):
        list(iter_frames(path))


def test_calling_the_detector_on_a_video_points_to_stream(detector, tmp_path):
    with pytest.raises(DatasetError, match=r"Detector\.stream"):
        detector(write_video(tmp_path / "a.mp4", 1))


def test_predict_keeps_the_results_of_a_truncated_video(detector, tmp_path):
    path = write_video(tmp_path / "a.mp4", 5)
    path.write_bytes(path.read_bytes()[:-50])
    summary = predict(detector, path, tmp_path / "out")
    assert summary.image_count == len(list(iter_frames(tmp_path / "out/drawn/a.mp4"))) == 4
    assert "after 4 frames" in summary.errors[0]


def test_rotation_is_applied_as_opencv_does(tmp_path):
    import cv2

    path = write_video(tmp_path / "a.mp4", 1, rotation=90)
    expected = cv2.VideoCapture(str(path)).read()[1][..., ::-1]
    assert expected.shape == (120, 90, 3)
    assert np.abs(next(iter_frames(path)).pixels - expected.astype(int)).mean() < 3


def test_playlist_with_a_video_suffix_is_refused(tmp_path):
    write_video(tmp_path / "other.mp4", 1)
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(DatasetError, match="cannot be read as a video"):
        next(iter_frames(tmp_path / "a.mp4"))
