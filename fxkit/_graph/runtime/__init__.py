"""What generated graphs call. Pickled graphs refer to these functions by name."""

from fxkit._graph.runtime.autograd import (
    apply_function,
    begin_backward_hooks,
    call_hook,
    end_backward_hooks,
    register_hook,
    run_checkpointed,
)
from fxkit._graph.runtime.guards import check_assert, guard, holds
from fxkit._graph.runtime.modes import enter_mode, leave_mode
from fxkit._graph.runtime.objects import (
    augmented,
    build,
    call_with_keywords,
    keep,
    member,
    rebind,
    refill,
    store,
)
from fxkit._graph.runtime.paths import choose, guard_modes, mode_of, modes_are, pick
from fxkit._graph.runtime.printing import print_text

__all__ = [
    "apply_function",
    "augmented",
    "begin_backward_hooks",
    "build",
    "call_hook",
    "call_with_keywords",
    "check_assert",
    "choose",
    "end_backward_hooks",
    "enter_mode",
    "guard",
    "guard_modes",
    "holds",
    "keep",
    "leave_mode",
    "member",
    "mode_of",
    "modes_are",
    "pick",
    "print_text",
    "rebind",
    "refill",
    "register_hook",
    "run_checkpointed",
    "store",
]
