"""Read a graph, whatever box is sought in it.

==============  ==================================================================================
``behaviours``  what one node's call does
``steps``       the nodes that a region may hold
``regions``     the regions that a few tensors determine
``hazards``     what the rest of the graph could notice of a replacement
==============  ==================================================================================
"""
