from libc.stdint cimport int32_t, uint8_t

import numpy as np


cdef inline int32_t find_root(int32_t[::1] parents, int32_t feature) noexcept nogil:
    while parents[feature] != feature:
        parents[feature] = parents[parents[feature]]
        feature = parents[feature]
    return feature


def merge_islands(Py_ssize_t n_features, const int32_t[:, ::1] pairs):
    """Run union-find. Return the first feature of each feature's island, and whether each pair joined two islands."""
    roots = np.arange(n_features, dtype=np.int32)
    joins = np.zeros(pairs.shape[0], dtype=np.uint8)
    cdef int32_t[::1] parents = roots
    cdef uint8_t[::1] joined = joins
    cdef int32_t a, b
    cdef Py_ssize_t row
    with nogil:
        for row in range(pairs.shape[0]):
            a, b = find_root(parents, pairs[row, 0]), find_root(parents, pairs[row, 1])
            joined[row] = a != b
            parents[max(a, b)] = min(a, b)
        for row in range(n_features):
            parents[row] = find_root(parents, row)
    return roots, joins.view(np.bool_)
