"""Run another program's script after importing swin-det.

    python -m swin_det.launch SCRIPT.py [ARGUMENT ...]

Most of mmdet's scripts import mmcv's ops before they read a config's `custom_imports`. Its
analysis scripts also read a config without a runner, so they are given a resolved copy.
"""

import runpy
import sys
import tempfile
from pathlib import Path

from swin_det.errors import SwinDetError
from swin_det.model_zoo import config_path, list_config_names


def main() -> None:
    """Run `sys.argv[1]` as `__main__`, with the remaining arguments."""
    sys.argv = sys.argv[1:]
    if not sys.argv:
        sys.exit(__doc__)
    script = Path(sys.argv[0])
    if not script.is_file():
        sys.exit(f"error: There is no script at {script}. Give a Python file's path first.")
    sys.path.insert(0, str(script.resolve().parent))  # As `python SCRIPT.py` would.
    with tempfile.TemporaryDirectory() as directory:
        if script.resolve().parts[-3:-1] == ("tools", "analysis_tools"):
            _prepare_analysis_script(script, Path(directory))
        elif "mmdet" in script.resolve().parts:
            sys.argv[1:2] = map(_expand_config_name, sys.argv[1:2])
        runpy.run_path(str(script), run_name="__main__")


def _expand_config_name(word: str) -> str:
    """Return the path of the shipped config that `word` names, unless it names a file."""
    return config_path(word) if word in list_config_names() and not Path(word).exists() else word


def _prepare_analysis_script(script: Path, directory: Path) -> None:
    """Replace the config in `sys.argv` with a resolved copy in `directory`."""
    # test_robustness.py imports `tools.analysis_tools`, as from the root of mmdet's repository.
    sys.path.insert(1, str(script.resolve().parents[2]))
    index = next((i for i, word in enumerate(sys.argv) if i and word.endswith(".py")), None)
    if index is None:
        return
    from swin_det.openmmlab.training.script_config import write_script_config

    try:
        sys.argv[index] = str(write_script_config(sys.argv[index], sys.argv, directory))
    except SwinDetError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
