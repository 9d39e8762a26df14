"""Make one call of a box, eagerly or under a capture, from its arguments to its result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fxkit._boxes.ops.definition import Definition
from fxkit._boxes.ops.flatten.changes import Changing, Withheld, deliver
from fxkit._boxes.ops.flatten.signature import (
    FlatCall,
    NeedsWithheldPart,
    Signature,
    eager_signature,
    flatten_call,
    shared_signature,
)
from fxkit._boxes.ops.flatten.state import CallFlattener
from fxkit._boxes.ops.flatten.tree import Path, subtrees
from fxkit._boxes.ops.infer.inference import infer_metadata, needs_of
from fxkit._boxes.ops.infer.metadata import OutputMetadata, current_autocast
from fxkit._boxes.ops.register.define import call_captured
from fxkit._boxes.ops.register.fakes import made_up_result
from fxkit._boxes.ops.run.eager import call_eagerly
from fxkit._objects.thread import this_thread
from fxkit._objects.walk import walk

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


def flatten_used(
    box: Definition,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    new_flattener: Callable[[], CallFlattener],
    infer: Infer,
    body_path: Path = (None,),
) -> FlatCall:
    """Take a call apart, but withhold the objects inside its arguments that the body leaves alone.

    One layer's operator then gets that layer's part of a cache. At first all such objects are
    withheld. Each time that the body, on fake tensors, touches one, that one is added. A body that
    does not run on fake tensors could touch others for other values, so it gets them all.
    """
    is_the_only_code = not (box.effects or box.fake or box.kernels or box.backward)
    wanted: set[str] | None = set() if is_the_only_code else None
    while True:
        flattener = new_flattener()
        flattener.wanted = wanted
        call = flatten_call(box, args, kwargs, flattener, body_path)
        if not call.objects:
            return call
        try:
            metadata = infer(shared_signature(box, call.form), call)
        except NeedsWithheldPart as error:
            if wanted is None or error.where in wanted:
                raise
            wanted.add(error.where)
            continue
        withholds = any(isinstance(tree, Withheld) for tree in subtrees(call.form))
        if withholds and (metadata is None or metadata.origin != "derived"):
            wanted = None
            continue
        is_changing = metadata is not None and isinstance(metadata.result, Changing)
        _refuse_second_way(box, call, call.objects if is_changing else flattener.plain_objects)
        return call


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
