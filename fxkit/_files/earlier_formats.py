"""What only the files of earlier formats name."""

from __future__ import annotations

from fxkit._stored import stored


@stored("StalenessCheck")
class StalenessCheck:
    """A pre-hook of format 2's lowered modules. A stored graph is a snapshot, so it is idle."""

    def __init__(self, leaves: object = ()) -> None:
        pass

    def __call__(self, module: object, args: object) -> None:
        pass
