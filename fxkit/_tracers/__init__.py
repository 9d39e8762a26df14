"""Tracers that combine by inheritance, and the runs of the model behind them.

==========================  ======================================================================
``policies``, ``tracer``    the public classes, which stand on ``base``
``schedule``                decides how often the model runs; the runs share a ``capture``
``run``                     one call of the model, which records one graph
``symbolic_run``            a run on ``proxies``
``example_run``             a run on real ``values``: ``inputs``, ``calls`` and ``results``
``second_run``              judges the Python state that a run leaves behind
``joining``, ``assembly``   merge the graphs, and build the module
==========================  ======================================================================
"""
