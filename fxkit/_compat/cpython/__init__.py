"""The parts of CPython that tracing needs, and that differ between its versions.

``bytecode`` gives the instructions of Python 3.10 to 3.14 in one spelling, and ``questions`` and
``asserts`` read them. ``rewriting`` swaps the callee at a call site. ``monitoring`` reports which
functions run. On a newer Python no bytecode is read or rewritten.
"""
