"""Pictures are read back as XML."""

import collections
import importlib.util
from xml.etree import ElementTree

import pytest
import torch
from common import Calls
from torch import fx, nn

import fxkit

X = torch.randn(2, 4)


@fxkit.wrap
def swish(x):
    return x * x.sigmoid()


def model():
    return nn.Sequential(nn.Sequential(nn.Linear(4, 3), nn.Tanh()), Calls(lambda y: swish(y).sum()))


def texts(svg):
    """Each piece of text, with how far to the right it stands."""
    root = ElementTree.fromstring(svg)
    assert not [one for one in root.iter() if one.tag.endswith("script")]
    found = [one for one in root.iter() if one.tag.endswith("text")]
    return {one.text.strip(): float(one.get("x")) for one in found}


def test_a_graph_shows_boxes_tags_modules_and_shapes(tmp_path):
    svg = fxkit.draw(fxkit.trace(model(), (X,), tags={"dense": nn.Linear}), tmp_path / "a.svg")
    assert (tmp_path / "a.svg").read_text(encoding="utf-8") == svg
    shape = "2\N{MULTIPLICATION SIGN}3"
    assert {"swish", "box", "tag: dense", "Sequential", "0.0", shape} <= set(texts(svg))


@pytest.mark.parametrize(
    "capture",
    [
        lambda one: fx.symbolic_trace(one).graph,
        lambda one: fxkit.lower(fxkit.trace(one, (X,))),
        lambda one: torch.export.export(one, (X,)),
        lambda one: fxkit.aot_graphs(one, (X,)).joint,
    ],
)
def test_graphs_from_anywhere_are_drawn(capture):
    assert {"swish", "box"} <= set(texts(fxkit.draw(capture(model()))))


def test_both_traced_paths_are_drawn():
    ones = torch.ones(2)
    traced = fxkit.trace(
        lambda x: x.sin() if x.sum() > 0 else x.cos(), (ones,), more_examples=[((-ones,), {})]
    )
    assert {"sin", "cos"} <= set(texts(fxkit.draw(traced)))


def test_the_saved_tensors_stand_between_forward_and_backward():
    graphs = fxkit.aot_graphs(model(), (X,))
    places = texts(fxkit.draw(graphs))
    assert places["swish"] < places["swish_backward"] and "grad of 0.0.weight" in places
    saved = [places[name] for name in graphs.saved if name in places]
    assert any(places["forward"] < place < places["backward"] for place in saved)


def test_a_stitch_shows_its_pieces_links_and_reasons():
    def talks(x):
        hidden = swish(x)
        print("a break")
        return hidden.relu()

    words = " ".join(texts(fxkit.draw(fxkit.stitch(talks, (X,)))))
    assert all(part in words for part in ("piece 1", "swish", 'print("a break")', "operator"))


@pytest.mark.parametrize("tag", ['<script>"a" & {b|c}\\N</script>', "]]> &amp; \\", "{größe}"])
def test_a_tag_stays_text(tag):
    traced = fxkit.trace(model(), tags={tag: nn.Linear, "all": "**"})
    assert tag in texts(fxkit.draw(traced))
    assert f"tag: {tag}" in texts(fxkit.draw(fxkit.aot_graphs(traced, (X,))))


def test_the_suffix_chooses_the_format_and_bad_input_is_explained(tmp_path):
    traced = fxkit.trace(model())
    with pytest.raises(fxkit.FxkitError, match=r"\.svg"):
        fxkit.draw(traced, tmp_path / "a.txt")
    with pytest.raises(fxkit.FxkitError, match=r"fxkit\.trace"):
        fxkit.draw(model(), tmp_path / "a.svg")
    fxkit.draw(traced, tmp_path / "a.png")
    assert [one.read_bytes()[1:4] for one in tmp_path.iterdir()] == [b"PNG"]


def test_results_show_in_a_notebook_and_fall_back_to_text(monkeypatch):
    results = [fxkit.trace(model()), fxkit.aot_graphs(model(), (X,)), fxkit.stitch(model(), (X,))]
    assert all(texts(one._repr_mimebundle_()["image/svg+xml"]) for one in results)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert all(one._repr_mimebundle_() == {} for one in results)
    with pytest.raises(fxkit.FxkitError, match=r"fxkit\[draw\]"):
        fxkit.draw(results[0])


def test_the_many_parameters_of_one_call_and_their_gradients_are_drawn_as_one():
    block = fxkit.wrap(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    model = nn.Sequential(collections.OrderedDict(block=block, loss=Calls(torch.sum)))
    svg = fxkit.draw(fxkit.aot_graphs(model, (torch.randn(2, 4),)))
    assert "grad of block.*" in svg and "4 values" in svg and "block.0.weight" not in svg


@pytest.mark.parametrize(("path", "message"), [(3, "file name"), ("graph.txt", "end the name")])
def test_a_bad_path_is_explained(path, message):
    with pytest.raises(fxkit.FxkitError, match=message):
        fxkit.draw(fxkit.trace(nn.ReLU()), path)
