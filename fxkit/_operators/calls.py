"""Make one call of a box, eagerly or under a capture, from its arguments to its result."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fxkit._errors import LoweringError
from fxkit._operators.changes import Changing, Withheld, deliver
from fxkit._operators.define import call_captured
from fxkit._operators.definition import Definition
from fxkit._operators.eager import call_eagerly
from fxkit._operators.fakes import made_up_result
from fxkit._operators.flatten import CallFlattener
from fxkit._operators.inference import infer_metadata, needs_of
from fxkit._operators.metadata import OutputMetadata, Purity, current_autocast
from fxkit._operators.signature import (
    ChangesState,
    FlatCall,
    NeedsWithheldPart,
    Signature,
    eager_signature,
    flatten_call,
    shared_signature,
)
from fxkit._operators.tree import Path, subtrees
from fxkit._state.thread import this_thread
from fxkit._state.walk import walk

#: Infers the metadata of a call. It may give ``None`` if that cannot be done yet.
Infer = Callable[[Signature, FlatCall], OutputMetadata | None]


def call_uncaptured(box: Definition, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a box that has effects, kernels or a backward of its own, while nothing captures it."""
    call = flatten_call(box, args, kwargs)
    if box.effects and this_thread.in_dry_run:
        result = made_up_result(shared_signature(box, call.form), call.operands)
    else:
        result = call_eagerly(eager_signature(box, call.form), call.operands)
    return deliver(result, call.objects)


def call_operator(box: Definition, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a box as an operator, for ``make_fx``, AOTAutograd or export to see."""

    def infer(signature: Signature, call: FlatCall) -> OutputMetadata:
        needs = needs_of(signature, call.operands)
        return infer_metadata(signature, call.operands, needs, current_autocast()).metadata

    call = flatten_used(box, args, kwargs, lambda: CallFlattener(live=box.effects), infer)
    return deliver(call_captured(shared_signature(box, call.form), call.operands), call.objects)


class _Attempt(NamedTuple):
    call: FlatCall
    flattener: CallFlattener
    #: ``None`` if the call has no objects that made it necessary to look.
    metadata: OutputMetadata | None

    @property
    def changes_objects(self) -> bool:
        return self.metadata is not None and isinstance(self.metadata.result, Changing)


def flatten_used(
    box: Definition,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    new_flattener: Callable[[], CallFlattener],
    infer: Infer,
    body_path: Path = (None,),
) -> FlatCall:
    """Take a call apart, in the way that suits what the body does with the objects in it.

    An argument that is callable, hashes by value or is a registered pytree is mostly only read, and
    is first passed as such. If the body then changes any state, it is passed as a plain object.
    """

    def attempt(*, opens_all: bool) -> _Attempt:
        def flatten(wanted: set[str] | None) -> tuple[FlatCall, CallFlattener]:
            flattener = new_flattener()
            flattener.wanted, flattener.opens_all = wanted, opens_all
            return flatten_call(box, args, kwargs, flattener, body_path), flattener

        return _with_used_parts(box, flatten, infer)

    try:
        found = attempt(opens_all=False)
    except ChangesState:  # If that state is no argument's, this raises it again.
        found = attempt(opens_all=True)
    else:
        has_effects = found.metadata is not None and found.metadata.purity is Purity.EFFECTS
        if has_effects and found.flattener.has_closed_objects and not box.effects:
            with contextlib.suppress(LoweringError):  # They cannot be copied, so they are shared.
                opened = attempt(opens_all=True)
                found = opened if opened.changes_objects else found
    copied = found.call.objects if found.changes_objects else found.flattener.plain_objects
    _refuse_second_way(box, found.call, copied)
    return found.call


def _with_used_parts(
    box: Definition,
    flatten: Callable[[set[str] | None], tuple[FlatCall, CallFlattener]],
    infer: Infer,
) -> _Attempt:
    """Withhold the objects inside the arguments that the body leaves alone.

    One layer's operator then gets that layer's part of a cache. At first all such objects are
    withheld. Each time that the body, on fake tensors, touches one, that one is added. A body that
    does not run on fake tensors could touch others for other values, so it gets them all.
    """
    is_the_only_code = not (box.effects or box.fake or box.kernels or box.backward)
    wanted: set[str] | None = set() if is_the_only_code else None
    while True:
        call, flattener = flatten(wanted)
        if not call.objects and not flattener.has_closed_objects:
            return _Attempt(call, flattener, None)
        try:
            metadata = infer(shared_signature(box, call.form), call)
        except NeedsWithheldPart as error:
            if wanted is None or error.where in wanted:
                raise
            wanted.add(error.where)
            continue
        withholds = any(isinstance(tree, Withheld) for tree in subtrees(call.form))
        ran = metadata.reads.ran if metadata and metadata.reads else None
        asks_for_a_type = ran and "type" in ran.names(installed=False)  # Which touches nothing.
        if not withholds or (metadata and metadata.origin == "derived" and not asks_for_a_type):
            return _Attempt(call, flattener, metadata)
        wanted = None


def _refuse_second_way(box: Definition, call: FlatCall, copied: Sequence[Any]) -> None:
    """The body gets copies of these objects. It must not meet the originals too."""
    ids = set(map(id, copied))
    for value in walk(box.body, *call.form.shared_objects(), code=True) if ids else ():
        if id(value) in ids:
            raise box.error(
                f"is given a {type(value).__name__} that it can also reach through a variable. It "
                "gets a copy of the argument, which is not that object and does not share its "
                "changes. Use only one of the two ways."
            )
