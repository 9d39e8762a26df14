"""Run code on made-up tensors.

=============  ===================================================================================
``examples``   what each node's value was like
``operators``  which of ATen's operators are smooth, and the clamps that values cannot show
``runs``       one watched call
``autocast``   the nodes that run under it
=============  ===================================================================================
"""
