"""Answer questions about a flow, given evidence on some of its columns.

``evidence`` says what is known, and ``posterior`` conditions a flow on it, with the help of
``proposals`` and the ``sampler``. ``queries`` has the six questions, which ``missing`` and
``conditional`` serve. This package lies below ``flow``: ``protocols`` has all that it needs of one.
"""
