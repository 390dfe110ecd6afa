"""Skerry's kernels. They do not validate their arguments, and run without the GIL."""

include "masks.pxi"
include "tree.pxi"
include "sketch.pxi"
include "interactions.pxi"
include "islands.pxi"
