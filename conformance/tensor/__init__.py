"""The tensor suite: the argument checks and index arithmetic that keep kernels in bounds."""
