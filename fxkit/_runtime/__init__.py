"""What generated graphs call. Pickled graphs refer to these functions by name."""

from fxkit._runtime.autograd import (
    apply_function,
    begin_backward_hooks,
    call_hook,
    end_backward_hooks,
    register_hook,
    run_checkpointed,
)
from fxkit._runtime.guards import check_assert, guard, holds
from fxkit._runtime.modes import enter_mode, leave_mode
from fxkit._runtime.objects import augmented, build, keep, member, rebind, refill, store
from fxkit._runtime.paths import choose, guard_modes, modes_are, pick
from fxkit._runtime.printing import print_text

__all__ = [
    "apply_function",
    "augmented",
    "begin_backward_hooks",
    "build",
    "call_hook",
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
    "modes_are",
    "pick",
    "print_text",
    "rebind",
    "refill",
    "register_hook",
    "run_checkpointed",
    "store",
]

# Generated code and pickles name them by this package, whichever file they are in.
for _name in __all__:
    globals()[_name].__module__ = __name__
