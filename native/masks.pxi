from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memset

import numpy as np


def build_group_masks(
    Py_ssize_t n_features, const int32_t[::1] members, const int32_t[::1] sizes, Py_ssize_t n_sides
):
    """Return masks (groups * n_sides, n_features). A group's last row masks only it, and any other keeps only it.

    `members` concatenates the groups' features, `sizes[g]` of them for group g.
    """
    result = np.empty((sizes.shape[0] * n_sides, n_features), dtype=np.uint8)
    cdef uint8_t[:, ::1] masks = result
    cdef Py_ssize_t group, side, member, start = 0
    cdef bint keeps_others
    with nogil:
        for group in range(sizes.shape[0]):
            for side in range(n_sides):
                keeps_others = side == n_sides - 1
                memset(&masks[group * n_sides + side, 0], keeps_others, n_features)
                for member in range(start, start + sizes[group]):
                    masks[group * n_sides + side, members[member]] = not keeps_others
            start += sizes[group]
    return result.view(np.bool_)
