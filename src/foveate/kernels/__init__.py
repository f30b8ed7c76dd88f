"""GPU kernels: tensors in, tensors out. This file holds the sizes that they share with `ops`."""

GROUP = 128
"""Queries that share one selection of keys."""

CUBE = 64
"""Keys that the tail pools into one. A cube's selection is one 64-bit word."""

CENTRES = 4
"""Mean queries that score the keys for a group."""

SAMPLE = 4096
"""Keys from which selection estimates each softmax normaliser and each threshold."""

WEIGHTED_CENTRES, WEIGHTED_SAMPLE = 8, 2048
"""The same two for the weighted selection, whose scores are in INT8 and so cost half as much."""

CLUSTERING_ROUNDS, SEED_STEP = 2, 5
"""Its means come from so many rounds of k-means. Those start from queries that are spread evenly
over the group, each this much further into its own stretch than the last."""

WEIGHT_RANGE = 60.0
"""The base 2 logarithm of a key's weight in that selection lies within this distance of 0."""

RUN = 4096
"""Neighbours in the token order among which keys are ordered by content."""

POWER_STEPS = 3
"""Of the iteration that finds the direction along which such a run is halved."""

RIDGE = 0.2
"""The regularisation of the repair's fit, over the mean variance of the queries' channels."""

# A key's rank is its score's float32 bits, with the lowest ones replaced by a permutation of its
# position. Equal scores are thereby spread evenly over the video, and never tie within a sample
# of consecutive keys.
TIE_MASK = SAMPLE - 1
TIE_STEP = 2531
SCORE_MASK = 0x7FFFFFFF - TIE_MASK
