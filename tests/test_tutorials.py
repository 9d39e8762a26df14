"""Each tutorial runs, and checks its own results."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

TUTORIALS = sorted((Path(__file__).parents[1] / "tutorials").glob("*.py"))


def require_download(name):
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download(name, "config.json", force_download=True)
    except Exception as error:  # Each HTTP client has its own.
        pytest.skip(f"cannot download {name}: {type(error).__name__}")


@pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.stem)
def test_tutorial(path, tmp_path):
    for name in set(re.findall(r'"((?:distilbert|HuggingFaceTB)/[\w-]+)"', path.read_text())):
        require_download(name)
    done = subprocess.run([sys.executable, path], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout and not list(tmp_path.iterdir())
