"""Notice when Python state has changed that an opened body has built in.

An operator runs its body on each call, and so follows a global. A trace of the body does not::

    SCALE = 2.0
    box = fxkit.wrap(lambda x: x * SCALE)    # Opened, it is `x * 2.0` for good.

Dynamo has not looked inside the box and has no guard for that, so the backend adds one.
"""

from __future__ import annotations

from collections.abc import Sequence

from fxkit._objects.python_state import PythonState


class StateOfBodies:
    """All that the opened bodies of one graph can reach, as it was when they were traced."""

    def __init__(self) -> None:
        #: Layers share most of it, such as their configuration, which is then checked only once.
        self._whole = PythonState()
        self._by_box: dict[str, PythonState] = {}

    def __bool__(self) -> bool:
        return bool(self._by_box)

    def add(self, box_name: str, roots: Sequence[object]) -> None:
        """Remember what the body of a box can reach from these objects."""
        for state in self._whole, self._by_box.setdefault(box_name, PythonState()):
            for root in roots:
                state.add(root)

    def stale_boxes(self) -> list[str]:
        """The names of the boxes that can reach something which has changed since."""
        if not self._whole.changed_places():
            return []
        return [name for name, state in self._by_box.items() if state.changed_places()]
