"""From tagged nodes to operators (``lower``), and back (``body``, ``dissolve``)."""
