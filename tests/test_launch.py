import subprocess
import sys

from swin_det import config_path


def launch(*arguments):
    command = [sys.executable, "-m", "swin_det.launch", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_script_runs_as_under_python_but_after_swin_det(tmp_path):
    (tmp_path / "beside.py").touch()
    (tmp_path / "script.py").write_text(
        "import beside, sys\nprint(__name__, sys.argv[1:], 'swin_det' in sys.modules)\nsys.exit(3)"
    )
    result = launch(tmp_path / "script.py", "a b", "--help")
    assert (result.returncode, result.stdout) == (3, "__main__ ['a b', '--help'] True\n")


def test_missing_script_is_explained():
    assert "SCRIPT.py [ARGUMENT" in launch().stderr
    assert launch("gone.py").stderr.startswith("error: There is no script at gone.py")


def test_mmdets_scripts_take_a_shipped_configs_name(tmp_path):
    (script := tmp_path / "mmdet/print_config.py").parent.mkdir()
    script.write_text("import sys\nprint(sys.argv[1:])")
    assert launch(script, "finetune.py").stdout == f"{[config_path('finetune.py')]}\n"
