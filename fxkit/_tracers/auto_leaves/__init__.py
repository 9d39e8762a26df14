"""``auto_leaves=True``: keep whole the calls that would need a guard or be refused.

``candidates`` picks the smallest call around a line, and ``search`` traces again with those as
leaves until no more are needed. ``side_effects`` rules out the leaves that tell traced code
something behind the graph's back.
"""
