"""A plan as tiles for a GPU.

A block of threads copies the rows of a tile into an *image* of the source in shared memory, converts that
into an image of the destination, and copies the rows of that out. So global memory is only ever touched in
contiguous vectors, and the permutation happens where any order is cheap.
"""
