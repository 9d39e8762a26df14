"""Put Dynamo's graphs, and the numbers and text that pass between them, on a tape."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from fxkit._compat import stitching as dynamo
from fxkit._compat.dispatch import in_functorch
from fxkit._errors import TraceError, is_user_file, user_line
from fxkit._objects.isolation import RandomState
from fxkit._objects.structure import LITERALS
from fxkit._stitch.checkpoints import Region
from fxkit._stitch.modes import Modes
from fxkit._stitch.numbers import Number, is_number, leaves, plain
from fxkit._stitch.printing import Marks
from fxkit._stitch.tape import Stretch, Tape, refusal

#: A longer list is guarded as a whole, since each number costs a node.
_MOST_NUMBERS_FOLLOWED = 1024


class Recorder:
    """Follows one call of a model.

    Args:
        follows_numbers: Whether the result of ``.item()`` stays a value of the graph. If not, the
            model gets plain numbers and text, which are guarded.
    """

    number_class: Any = Number
    mode: Any

    def __init__(self, tape: Tape, follows_numbers: bool) -> None:
        self.tape, self.marks = tape, Marks()
        self.usual = Modes.now()
        #: The gradient mode outside the ``autograd.Function`` that is running, if one is.
        self.grad = self.usual.grad
        #: The attributes and globals in the code that ran: in anybody's, and in the user's.
        self.names: set[str] = set()
        self.user_names: set[str] = set()
        #: Whether Dynamo dropped the backward of a Function, since no input needed a gradient.
        self.dropped_backward = False
        self.relies_on_strides = False
        #: Whether ``float()`` or ``int()`` was called on a tensor between two graphs.
        self.converts_tensors = False
        #: For each reentrant checkpoint that is running, the regions that its inside lies in.
        self.reentrant: list[tuple[Region, ...]] = []
        self.function_wrapper: types.CodeType | None = None
        self._follows_numbers = follows_numbers
        self._thread, self._is_paused, self._is_over = threading.get_ident(), False, False
        self._codes: dict[int, types.CodeType] = {}
        self._usual_hook = dynamo.saved_tensor_hook()
        self._checkpoints: dict[Any, Region] = {}
        self._generators = RandomState()
        self._failure: tuple[Exception, str] | None = None

    # When it records.

    @property
    def is_recording(self) -> bool:
        return not (self._is_paused or self._is_over) and threading.get_ident() == self._thread

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Surrounds the recording of one thing that the model does."""
        with self.paused(), dynamo.without_mode(self.mode), self._noting_failure():
            self._check_generators()
            self._enter_regions()
            frame: Any = sys._getframe()
            while frame is not None and frame.f_code is not dynamo.run_dynamo.__code__:
                self.saw_code(frame.f_code)
                frame = frame.f_back
            yield
            self._generators = RandomState()

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failure = self._failure or (error, user_line())
            raise

    def finish(self) -> None:
        if self._failure is not None:
            error, line = self._failure
            raise TraceError(
                f"Cannot stitch: the model catches {error!r}, and a graph cannot.\n{line}\n"
                "Keep the `try` whole with fxkit.wrap."
            ) from error
        self._check_generators()
        self.tape.regions = ()
        if Modes.now() != self.usual:
            raise refusal(
                "the model leaves a mode switched.", "Use no_grad and autocast in `with`."
            )

    def stop(self) -> None:
        """From now on the numbers that the model has kept behave as plain ones."""
        self._is_over = True

    def _check_generators(self) -> None:
        if self._generators.torch_moved():
            raise refusal("the model seeds PyTorch's generator.", "Seed it outside the model.")
        if self._generators.python_moved():
            raise refusal(
                "the model has drawn from Python's or NumPy's generator.",
                "Draw with torch, or keep that code whole with fxkit.wrap.",
            )

    def _enter_regions(self) -> None:
        self.tape.regions = self.reentrant[-1] if self.reentrant else ()
        if (hook := dynamo.saved_tensor_hook()) is self._usual_hook:
            return
        if getattr(hook, "__module__", None) != "torch.utils.checkpoint":
            raise refusal("a break falls inside saved_tensors_hooks.", "Set them around the model.")
        region = self._checkpoints.setdefault(hook, Region({"use_reentrant": False}))
        if region not in self.tape.regions:
            self.tape.regions += (region,)

    def modes(self) -> Modes:
        if in_functorch():
            raise refusal("a break falls inside a torch.func transform.")
        if dynamo.inside_function_forward() and not self.reentrant:
            raise refusal(
                "an autograd.Function that was defined during the call would lose its backward.",
                "Define the class before the model runs.",
            )
        return Modes.now()

    def note_grad_mode(self) -> None:
        if not torch.is_inference_mode_enabled():
            self.grad = torch.is_grad_enabled()

    # What Dynamo reports.

    def saw_code(self, code: types.CodeType) -> None:
        if id(code) not in self._codes:  # Dynamo's code cannot always be hashed.
            self._codes[id(code)] = code
            if is_user_file(code.co_filename):
                self.user_names.update(code.co_names)
            self.names.update(code.co_names)

    def size_was_fixed(self, tensor: Tensor | None) -> None:
        with self.paused(), dynamo.without_mode(self.mode):
            self.tape.fix_size(tensor)

    def backend(self, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        codes = dynamo.code_being_compiled()
        for code in codes:
            self.saw_code(code)
        graphs = [one.graph for one in module.modules() if isinstance(one, fx.GraphModule)]
        kept = sum(dynamo.keeps_backward(node) for graph in graphs for node in graph.nodes)
        called = sum(code is self.function_wrapper for code in codes)
        self.dropped_backward |= called > kept and torch.is_grad_enabled()
        work = [
            one for one in module.graph.nodes if one.op != "placeholder" and one.target != "item"
        ]
        if len(work) == 1 and not work[0].all_input_nodes:
            return lambda *_: work[0].args[
                0
            ]  # Dynamo has only looked at a number, and made a graph of that.
        return functools.partial(self._run_compiled, module)

    def _run_compiled(self, module: fx.GraphModule, *args: Any) -> Any:
        if not self.is_recording:
            return module.forward(*args)
        with self.step():
            stretch = self.tape.stretch(self.modes(), module)
            node = self.tape.add_to(stretch, "graph", args, op="call_module")
            results = self.tape.noting_writes(stretch, args, lambda: module.forward(*args))
            self.note_grad_mode()
            returned: Any = module.graph.output_node().args[0]
            for result, example in zip(results, map(dynamo.example_of, returned), strict=True):
                if not all(type(size) is int for size in getattr(example, "shape", ())):
                    self.tape.doubt_size(result)
            return self.follow(results, node)

    # Results.

    def follow(self, result: Any, node: fx.Node) -> Any:
        """Bind a call's result to its node, and return what the model is given."""
        guarded: list[tuple[fx.Node, Any]] = []
        result = self._follow(result, node, guarded)
        for part, value in guarded:
            self.tape.guard(part, "bool" if isinstance(value, bool) else "value", value)
        return result

    def _follow(self, result: Any, node: fx.Node, guarded: list[tuple[fx.Node, Any]]) -> Any:
        stretch: Stretch | None = node.meta["stretch"]
        if isinstance(result, Tensor):
            if not self.tape.is_bound(result) or (
                stretch and self.tape.was_written(result, stretch)
            ):
                self.tape.bind(result, node)
            else:
                # The call handed its argument back, as contiguous() does for some strides.
                self.relies_on_strides = True
        elif type(result) in (int, float) and self._follows_numbers:
            result = Number(result, node, self)
            self.tape.bind_number(result)
        elif isinstance(result, tuple | list | dict) and not self._is_guarded_whole(result):
            keys = result if isinstance(result, dict) else range(len(result))
            if stretch and not stretch.compiled and type(result) in (tuple, list):
                self.tape.guard(node, "len", len(result), within=stretch)
            parts = {k: self._follow(result[k], self.tape.item(node, k), guarded) for k in keys}
            if any(part is not result[key] for key, part in parts.items()):
                result = _like(result, parts)
        elif result is not None:
            if not isinstance(result, (*LITERALS, list, torch.Size)):
                raise refusal(f"a {type(result).__name__} passes from one piece to another.")
            guarded.append((node, result[:] if isinstance(result, list) else result))
        return result

    @staticmethod
    def _is_guarded_whole(result: Any) -> bool:
        found = leaves(result)
        is_long = len(found) > _MOST_NUMBERS_FOLLOWED and not any(map(torch.is_tensor, found))
        return is_long or isinstance(result, torch.Size)

    # What numbers ask for.

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        with self._noting_failure() if self.is_recording else contextlib.nullcontext():
            result = function(*plain(operands))
        if not self.is_recording:
            for operand in filter(is_number, operands):
                self.pin(operand)
            return result
        with self.step():
            stretch = None if isinstance(result, bool) else self.tape.stretch(self.modes())
            return self.follow(result, self.tape.add_to(stretch, function, operands))

    def pin(self, number: Number) -> Any:
        if not self._is_over:
            with self.paused():
                self.tape.guard(number, "value", number.value)
        return number.value

    def show(self, function: Callable[..., str], value: Any, *options: Any) -> str:
        if not self.is_recording:
            return function(self.pin(value), *options)
        with self.step():
            text = function(plain(value), *options)
            if not self._follows_numbers:
                return str(self.follow(text, self.tape.add(function, (value, *options))))
            field = f"{{:{options[0]}}}" if function is format else "{!r}"
            return self.marks.mark(text, field, self.tape.argument(value))

    def take_text(self, stream: str, text: str) -> None:
        """Record a write to a stream. Whatever is paused prints again by itself."""
        if self.is_recording and text:
            with self.step():
                self.tape.print(*self.marks.template(text), stream)


def _like(container: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(container, dict):
        return type(container)(parts)
    return getattr(container, "_make", type(container))(parts.values())
