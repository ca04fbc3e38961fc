"""Answer questions about a flow, given evidence on some of its columns.

``evidence`` says what is known. ``weighting`` turns it into a weight on the flow's noise, with the
help of ``proposals``, and ``posterior`` has the ``sampler`` draw that noise. ``queries`` has the
six questions, which ``missing`` and ``conditional`` serve. This package lies below ``flow``, and
``protocols`` has all that it needs of one.
"""
