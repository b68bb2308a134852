"""A minimal runtime with one known bug."""


def has_dim(sizes, dim):
    return -len(sizes) <= dim < len(sizes)


def is_contiguous(sizes, strides):
    expected = 1
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        if size != 1 and stride != expected:
            return False  # wrong for an empty tensor, which is always contiguous
        expected *= size
    return True
