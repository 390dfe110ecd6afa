from libc.stdint cimport int32_t
from libc.stdlib cimport qsort

import numpy as np


cdef struct IndexedStrength:
    double strength
    int32_t index


cdef int compare_descending(const void* left, const void* right) noexcept nogil:
    cdef const IndexedStrength* a = <const IndexedStrength*>left
    cdef const IndexedStrength* b = <const IndexedStrength*>right
    if a.strength != b.strength:
        return -1 if a.strength > b.strength else 1
    return a.index - b.index


def compute_interactions(const int32_t[:, ::1] pairs, const double[:, ::1] single, const double[:, ::1] joint):
    """Return each pair's strength and its value on each side: ArchDetect (Tsang, Rambhatla and Liu, arXiv 2006.10965).

    `single` (features, sides) and `joint` (pairs, sides) hold effects. The last side is v(all) - v(all but I), and one
    before it is v(I) - v(none).
    """
    cdef Py_ssize_t row, side, i, j, n_sides = single.shape[1]
    result = np.zeros((pairs.shape[0], 1 + n_sides))
    cdef double[:, ::1] values = result
    cdef double value
    with nogil:
        for row in range(pairs.shape[0]):
            i, j = pairs[row, 0], pairs[row, 1]
            for side in range(n_sides):
                if side == n_sides - 1:
                    value = single[i, side] + single[j, side] - joint[row, side]
                else:
                    value = joint[row, side] - single[i, side] - single[j, side]
                values[row, 0] += value * value / n_sides
                values[row, 1 + side] = value
    return result


def select_top_k(const double[:] strengths, Py_ssize_t top_k, double floor):
    """Return the indices of the `top_k` greatest strengths above `floor`, greatest first, ties by index."""
    table = np.empty(strengths.shape[0] + 1, np.dtype([("strength", "f8"), ("index", "i4")], align=True))
    cdef IndexedStrength[::1] ranked = table
    cdef Py_ssize_t index, count = 0
    with nogil:
        for index in range(strengths.shape[0]):
            if strengths[index] > floor:
                ranked[count].strength = strengths[index]
                ranked[count].index = index
                count += 1
        qsort(&ranked[0], count, sizeof(IndexedStrength), compare_descending)
    return table["index"][:min(count, top_k)].copy()
