"""The parts of CPython that tracing needs, and that differ between its versions.

``bytecode`` gives the instructions of Python 3.10 to 3.14 in one spelling, and ``questions``,
``asserts`` and ``assignments`` read them. ``rewriting`` swaps the callee at a call site, and
``identity`` has ``is`` tests reported. ``monitoring`` reports which functions run. On a newer
Python no bytecode is read or rewritten.
"""
