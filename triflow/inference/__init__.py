"""Answer questions about a flow, given evidence on some of its columns.

``evidence`` says what is known of some rows. One row of evidence, together with its context, is a
*condition*, and a query answers for a batch of B of them. ``weighting`` turns each condition into a
weight on the flow's noise, with the help of ``proposals``, and ``posterior`` has the ``sampler``
draw that noise. ``queries`` has the six questions, which ``missing`` and ``conditional`` serve.
This package does not import ``flow``; ``protocols`` states what it needs of a flow.
"""
