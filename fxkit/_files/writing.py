"""Write files so that a failure leaves what was there before."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fxkit._errors import FxkitError


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a scratch path with the same name, which replaces ``path`` if the block succeeds.

    Files that the block writes beside it, such as ONNX's external weights, move along. All
    get the mode of the file that is replaced.
    """
    target = Path(path).resolve()
    if target.is_dir() or not target.parent.is_dir():
        raise FxkitError(f"Cannot write {str(path)!r}: give a file name in a folder that exists.")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".fxkit-") as folder:
        yield Path(folder, target.name)
        for written in sorted(Path(folder).iterdir(), key=lambda file: file.name == target.name):
            with contextlib.suppress(FileNotFoundError):  # A new file gets the usual mode.
                shutil.copymode(target, written)
            written.replace(target.parent / written.name)
