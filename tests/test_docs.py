"""Every example in the README, the manual and the docstrings runs, and the API is as recorded."""

import doctest
import inspect
import re
from pathlib import Path

import pytest
import torch
from common import python
from expecttest import assert_expected_inline

import fxkit

ROOT = Path(__file__).parents[1]
API = (ROOT / "docs" / "api.md").read_text()
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def members(kind):
    """The members that a public class defines and the manual names."""
    names = [name for name in vars(kind) if re.search(rf"`\.?{name}`", API)]
    return {name: getattr(kind, name) for name in sorted(names)}


def documented():
    for name in fxkit.__all__:
        yield name, (thing := getattr(fxkit, name))
        for member, value in members(thing).items() if isinstance(thing, type) else ():
            if ">>>" in (value.__doc__ or "") and callable(value) and not isinstance(value, type):
                yield f"{name}.{member}", value


DOCUMENTED = dict(documented())


@pytest.mark.parametrize("name", DOCUMENTED)
def test_the_example_of_a_public_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"fxkit": fxkit, "torch": torch, "nn": torch.nn, "fx": torch.fx, "__name__": "__main__"}
    test = doctest.DocTestParser().get_doctest(DOCUMENTED[name].__doc__, scope, name, None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert attempted and not failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_and_links_of_a_page(page, tmp_path):
    text = page.read_text()
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    blocks = re.findall(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", text, re.S | re.M)
    if blocks:
        printed = python(tmp_path, "\n".join(code for code, _ in blocks))
        printed = printed.replace("script.py", "model.py")
        for _, shown in blocks:
            assert " ".join(shown.split()) in " ".join(printed.split())


def test_the_manual_lists_every_public_name():
    assert [name for name in fxkit.__all__ if f"`{name}" not in API] == []


def parameters(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", text)


def test_the_public_api_is_as_recorded():
    """Add to it with EXPECTTEST_ACCEPT=1. Nothing may be removed or changed."""
    lines = []
    for name in fxkit.__all__:
        thing = getattr(fxkit, name)
        is_error = isinstance(thing, type) and issubclass(thing, Exception)
        is_made_by_fxkit = name in ("Box", "AotGraphs", "Stitched", "Piece", "Patch")
        lines.append(name + ("" if is_error or is_made_by_fxkit else parameters(thing)))
        for member, value in members(thing).items() if isinstance(thing, type) else ():
            lines.append(f"    {member}{parameters(value) if inspect.isfunction(value) else ''}")
    assert_expected_inline(
        "\n".join(lines),
        """\
AotGraphs
    gradient_names
    step(self, *args, **kwargs)
AssertTracer(**options)
AuditReport(rows)
    ok
AuditRow(box, stage, status, detail)
    box
    detail
    is_ok
    stage
    status
AutowrapTracer(*, wrap=None, **options)
Box
    register_backward(self, function)
    register_fake(self, function)
    register_kernel(self, device, *, tolerance=None)
    register_onnx(self, function)
ExampleTracer(*, args=None, kwargs=None, more_examples=(), max_nodes=100000, specialize=False, **options)
FxkitError
GuardError
LeafTracer(*, leaves=None, inline=None, auto_leaves=False, **options)
Link(producer, output, consumer, input)
LoweringError
Patch
    undo(self)
Piece
Registry(*targets)
    add(self, target, /, **options)
    disable(self)
    enable(self)
Stitched
    to_onnx(self, folder, **options)
TaggingTracer(*, tags=None, **options)
    tags_for(self, node)
TraceError
Tracer(*, tags=None, **options)
aot_graphs(model, args, kwargs=None, *, loss_index=0, decompositions=None, dynamic_shapes=None)
attributes(node)
audit(model, args, kwargs=None)
backend(*passes, keep=(), compiler='inductor')
body(node)
box_of(thing)
dissolve(module_or_program, boxes=None)
draw(thing, path=None)
export(model, args=(), kwargs=None, *, dynamic=False, more_examples=(), **options)
load(path, **options)
lower(module, args=None, kwargs=None, *, tag='opaque', regions=False)
patch(model, boxes, args=(), kwargs=None, *, drop=())
recognize(module, boxes)
save(program, path, **options)
stitch(model, args, kwargs=None, *, dynamic=False)
tag_scope(name)
tags(node)
to_onnx(model, args, path=None, *, kwargs=None, **options)
trace(root, args=None, kwargs=None, *, more_examples=(), tracer=Tracer, **options)
wrap(target=None, /, *, name=None, tags=(), effects=False, compile=False, recompute=False, strict=True, **unknown)""",  # noqa: E501
    )
