"""The dispatcher and what stands around it. Import from here, and not from the files.

==============  ==========================================
``captures``    what this thread is running under
``contexts``    ways to step out of that, and back in
``subclasses``  fake tensors, and tensors that wrap others
``memory``      storages, versions and aliases
``operators``   schemas, collectives and generators
``compilers``   what to tell compilers about an operator
==============  ==========================================
"""

from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import (
    TorchDispatchMode,
)
from torch.utils._pytree import SUPPORTED_NODES as PYTREE_NODES
from torch.utils._pytree import (
    is_structseq_class,
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)

from fxkit._compat.dispatch.captures import (
    any_autocast_enabled,
    attention_backends,
    autocast_device_types,
    default_device,
    fake_mode,
    functions_wrapped_by_fx,
    fx_is_tracing,
    fx_state,
    in_forward_ad,
    in_functorch,
    in_torch_compile,
    is_aten_tracer,
    is_capturing,
    jit_is_tracing,
    mode_count,
    symbolic_tracer_of_this_thread,
    traces_before_dispatch,
    wants_operators,
)
from fxkit._compat.dispatch.compilers import (
    forbid_recomputing_last_call,
    forget_compiled_code,
    keep_through_dead_code_elimination,
    keep_twins_apart,
    order_effects,
    recurrent_layers_allowed,
    salt_compile_caches,
)
from fxkit._compat.dispatch.contexts import (
    autograd_is_hidden,
    autograd_restored,
    below_autograd,
    outside_capture,
    torch_function_is_enabled,
    torch_function_restored,
    without_modes,
)
from fxkit._compat.dispatch.memory import (
    any_requires_grad,
    base_of,
    has_gradient_hooks,
    is_alias_of,
    move_to_storage,
    overlap,
    owns_its_memory,
    storage_id,
    users_of_memory,
    version,
    versions,
)
from fxkit._compat.dispatch.operators import (
    flop_counting_mode,
    has_flop_formula,
    is_collective,
    is_defined,
    is_own_generator,
    is_process_group,
    schema_of,
)
from fxkit._compat.dispatch.subclasses import (
    as_traced,
    has_values,
    has_wrapper_subclass,
    is_ordinary,
    is_plain_with_values,
    is_real_tensor,
    overrides_torch_function,
    plain_tensors,
    real_behind,
    real_object,
    waited,
)
from fxkit._compat.watching import hidden_from_dynamo

__all__ = [
    "PYTREE_NODES",
    "DeviceContext",
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "TorchDispatchMode",
    "any_autocast_enabled",
    "any_requires_grad",
    "as_traced",
    "attention_backends",
    "autocast_device_types",
    "autograd_is_hidden",
    "autograd_restored",
    "base_of",
    "below_autograd",
    "default_device",
    "fake_mode",
    "flop_counting_mode",
    "forbid_recomputing_last_call",
    "forget_compiled_code",
    "functions_wrapped_by_fx",
    "fx_is_tracing",
    "fx_state",
    "has_flop_formula",
    "has_gradient_hooks",
    "has_values",
    "has_wrapper_subclass",
    "hidden_from_dynamo",
    "in_forward_ad",
    "in_functorch",
    "in_torch_compile",
    "is_alias_of",
    "is_aten_tracer",
    "is_capturing",
    "is_collective",
    "is_defined",
    "is_ordinary",
    "is_own_generator",
    "is_plain_with_values",
    "is_process_group",
    "is_real_tensor",
    "is_structseq_class",
    "jit_is_tracing",
    "keep_through_dead_code_elimination",
    "keep_twins_apart",
    "mode_count",
    "move_to_storage",
    "order_effects",
    "outside_capture",
    "overlap",
    "overrides_torch_function",
    "owns_its_memory",
    "plain_tensors",
    "real_behind",
    "real_object",
    "recurrent_layers_allowed",
    "salt_compile_caches",
    "schema_of",
    "storage_id",
    "symbolic_tracer_of_this_thread",
    "torch_function_is_enabled",
    "torch_function_restored",
    "traces_before_dispatch",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
    "users_of_memory",
    "version",
    "versions",
    "waited",
    "wants_operators",
    "without_modes",
]
