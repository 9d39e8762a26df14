"""fxkit's ``GraphModule``, the tags on its nodes, and the functions that its code calls."""
