"""Python state: walking objects, undoing a run, and noticing what has changed.

``walk`` finds the ``places`` in which objects keep state. ``changes`` saves and compares those, and
a ``dry_run`` puts them back. ``reads`` is the one check that what some code has read is as it was.
"""
