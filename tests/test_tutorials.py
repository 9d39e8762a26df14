"""Each tutorial runs, and checks its own results."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from common import require_download

TUTORIALS = sorted((Path(__file__).parents[1] / "tutorials").glob("*.py"))


@pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.stem)
def test_tutorial(path, tmp_path):
    for name in set(re.findall(r'"((?:distilbert|HuggingFaceTB)/[\w-]+)"', path.read_text())):
        require_download(name)
    done = subprocess.run([sys.executable, path], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout and not list(tmp_path.iterdir())
