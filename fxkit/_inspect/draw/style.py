"""The colours of a picture, and the Graphviz attributes of each kind of node."""

from __future__ import annotations

from typing import Any

#: Attributes of a node, an edge or a cluster.
Style = dict[str, Any]

TEXT, MUTED, LINE, WHITE = "#1f2937", "#6b7280", "#9ca3af", "#ffffff"
BOX, ON_BOX, SAVED, BREAK = "#4f46e5", "#e0e7ff", "#d97706", "#b91c1c"
TAG_COLOURS = ("#a7f3d0", "#fde68a", "#bae6fd", "#fbcfe8", "#fed7aa", "#ddd6fe", "#d9f99d")
FONT: Style = {"fontname": "Helvetica", "fontcolor": TEXT}

CALL_NODE: Style = {"fillcolor": WHITE, "color": LINE}
BOX_NODE: Style = {"fillcolor": BOX, "color": "#312e81", "fontcolor": WHITE, "penwidth": 1.5}
#: An input or an output.
END_NODE: Style = {"fillcolor": "#374151", "color": "#374151", "fontcolor": WHITE}
#: A parameter or a buffer.
STATE_NODE: Style = {
    "fillcolor": "#f3f4f6",
    "color": "#e5e7eb",
    "margin": "0.07,0.03",
    "height": 0.2,
}
GUARD_NODE = STATE_NODE | {"fillcolor": WHITE, "color": LINE, "style": "rounded,dashed,filled"}
#: Tensors that are saved for backward.
SAVED_NODE: Style = {"fillcolor": "#fef3c7", "color": SAVED, "margin": "0.09,0.04", "height": 0.2}
#: The two kinds of piece of a stitch.
COMPILED_NODE: Style = {"fillcolor": "#e0f2fe", "color": "#0284c7", "margin": "0.15,0.08"}
EAGER_NODE = COMPILED_NODE | {
    "fillcolor": "#f3f4f6",
    "color": MUTED,
    "style": "rounded,filled,dashed",
}
CLUSTER: Style = {
    "style": "rounded,filled",
    "color": "#cbd5e1",
    "fillcolor": "#64748b0d",
    "labeljust": "l",
    "labelloc": "t",
    "fontsize": 10,
    "margin": 8,
}
