import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "tools" / "benchmark.py"


def run_benchmark(arguments, directory):
    command = [sys.executable, SCRIPT, *arguments.split(), "--json", directory / "figures.json"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_a_case_gives_a_row_for_each_contender_and_a_chart(tmp_path):
    arguments = "backbone swinv2_t:w2:1x32x32:infer --peers torchvision --extras v1 --repeats 1"
    result = run_benchmark(arguments, tmp_path)
    assert result.returncode == 0, result.stderr
    (case,) = json.loads((tmp_path / "figures.json").read_text())["cases"]
    assert list(case["rows"]) == ["ours", "torchvision", "ours, as V1"]
    assert "torchvision" in (tmp_path / "figures.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("backbone swin_t:1x64x64", "infer or train"),
        ("growth --repeats 0", "above 0"),
        ("backbone --device gpu", "neither cpu nor cuda"),
        ("detector --size 128", "HEIGHTxWIDTH"),
    ],
)
def test_a_bad_flag_is_explained(arguments, phrase, tmp_path):
    result = run_benchmark(arguments, tmp_path)
    assert result.returncode and phrase in result.stderr and "Traceback" not in result.stderr


def test_a_contender_past_the_timeout_is_stopped_and_reported(tmp_path):
    arguments = "backbone swin_t:w2:1x512x512:train --peers torchvision --timeout 0.01"
    result = run_benchmark(arguments, tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("stopped after 0.01 s") == 2
