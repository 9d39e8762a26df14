"""Record one call of a model under Dynamo as one flat graph.

For this model::

    def forward(x):
        y = x.sin()
        scale = y.max().item()
        print(f"scale {scale:.2f}")
        return y / scale

the graph has these nodes. Those of one *segment* will become one piece::

    x = placeholder                          inputs.py
    guard(x, "shape", (2,))                  inputs.py
    y, max_1 = <Dynamo's graph>(x)           compiled.py    segment 0
    scale = max_1.item()                     eager.py       segment 1
    print_text("scale {:.2f}\\n", scale)      recorder.py
    result, = <Dynamo's graph>(y, scale)     compiled.py    segment 2
    return result                            outputs.py

The model computes with real tensors, and ``flat_graph`` knows the node of each. A number cannot be
known by its identity, so the model gets a stand-in from ``numbers``. Whatever Python learns about a
value or a size becomes a guard. ``opaque`` records boxes, ``autograd.Function``s and checkpoints,
``sizes`` the guards on sizes, and ``recorder`` holds what all of them share.
"""
