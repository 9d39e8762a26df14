"""Run the model, as often as it takes, and keep its Python state honest.

A ``capture`` holds what the runs of one trace share. A ``run`` calls the model once and records one
graph. ``schedule`` decides which runs there are. ``modes``, ``attributes``, ``leaf_attributes`` and
``leaf_state`` watch the state that a run reads and writes, ``second_run`` judges what it leaves
behind, and ``blame`` finds the line that did that. ``search`` is their view of ``auto_leaves``.
"""
