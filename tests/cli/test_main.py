import os
import subprocess
import sys

MAIN = "import sys; from swin_det.cli import main; sys.exit(main(['configs']))"


def test_a_closed_pipe_ends_a_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-c", MAIN], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_text_that_the_output_cannot_encode_is_escaped():
    printing = "import swin_det.cli.configs as c; c.run = lambda _: print('\\u699b'); " + MAIN
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    output = subprocess.check_output([sys.executable, "-c", printing], env=environment)
    assert output.strip() == b"\\u699b"
