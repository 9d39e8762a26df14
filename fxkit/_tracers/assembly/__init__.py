"""From the graphs of single runs to one module.

``examples`` and ``modes`` merge graphs: ``pairing`` decides which nodes they share, and ``joining``
puts the rest into subgraphs. ``contexts`` adds the nodes for modes and checkpoints. ``module``
builds the tree of modules that the graph lives on, and ``spelling`` gets round names that generated
code cannot spell. All of them add nodes through the ``editor``.
"""
