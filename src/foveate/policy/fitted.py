"""Every constant of the generation policy that was fitted to data and that no request measures.

The data are two small trained Wans, which docs/benchmarks.md describes. Nothing here was fitted on
pretrained weights. Times of kernels are in `costs.py`.
"""

# Fitted on the smooth test bed, at 40 steps with CFG.

PRICE, PRICE_POWER = 0.06, 2.5
"""The price of time at a tolerance of 0.14, and how it grows with the tolerance."""

FAINTEST = 0.02
"""The signal that the coarsest structure of a video has at pure noise, in effect."""

EARLY = 0.6
"""An early error counts by this power of the signal's later growth."""

SLOPE = 0.8
"""The share of the last slope that is extrapolated."""

MISS_GROWTH, LATE, LONGEST_GAP = 0.6, 0.5, 0.8
"""A miss grows with this power of the gap between computed steps, outputs change faster by `LATE`
near the end, and no gap is longer than `LONGEST_GAP`."""

LEFT_OVER, LEFT_AT_END = 0.55, 2.9
"""What a correction leaves of a forecast's error: from sigma 0.5 up, and at sigma 0."""

ATTENTION_GAIN = 0.8
"""The error of the model's output over that of its attention, as the price of keys assumes it."""

REPAIRED = 0.65
"""What the repair leaves of the effect of attention's error, since random errors partly cancel."""

CORRELATED = 6.4
"""The distance over which attention errs alike, so that its errors add up before squaring."""

USUAL_ATTENTION = 0.4
"""The time of attention in a computed step where it may be sparse, over that of dense attention."""

PROBES_APART = 0.35
"""A dense layer tries sparse attention once in this distance."""

FIRST_DRIFT, FIRST_FAR_DRIFT = 1.0, 3.0
"""How fast an anchor and a far group's stored state go stale, until a request has measured that."""

CANCELLED = 0.2
"""Rounding is random, so only this share of its error weighs as much as other errors."""

# Fitted on both test beds at 480p: 4, 8 and 20 steps without CFG and 40 with it, five prompts.

MEAN_GAIN, USUAL_GAINS = 1.45, (0.25, 6.0)
"""The heads' stream gains. Plans that also followed the differences inside this range were 0.3 to 2
dB worse on the rough bed, on prompts outside the fit."""

NEIGHBOURS = 2
"""A layer's importance is measured against this many layers on each side."""

LEAST_STREAM_VARIANCE = 0.02
"""The test beds' residual streams have 0.4 to 3. A layer that adds far less than this is quiet."""

STEP_GAIN, STEP_GROWTH, STEP_POWER = 1.75, 0.29, 1.25
"""A step's attention errs by its gain in the final latents, times a power of the signal's later
growth. The budget adds steps up with the last power, between errors that are alike and random."""

# Fitted on both test beds at 480p: 20 steps without CFG, 780 videos of 20 prompts. The videos
# varied these and most of the constants above at random. No other change helped on both beds.

ERROR_DECAY = 1.9
"""Plans assume that a head's squared error falls with this power of its keep ratio."""

SHORTEST_SLOPE = 0.1
"""The distance below which a slope is mostly rounding, and is hardly extrapolated."""

# Fitted on both test beds at 480p: the same four schedules, 280 videos of 20 prompts.

SUMMED_ATTENTION_GAIN = 1.03
"""Attention's error in the final latents, over the sum of its errors in all steps."""

FORECAST_GAIN, LAST_FORECAST_GAIN = 1.12, 1.63
"""The error in the final latents of forecasts, and of a forecast last step, over the ones that
their planning assumes."""

USUAL_ROUGHNESS, ROUGHNESS_SIGMA, ROUGHNESS_POWER = 0.2, 0.8, 1.75
"""The sensitivity is this power of the outputs' roughness at this sigma, over the usual one."""

LEAST_SENSITIVITY, UNMEASURED_SENSITIVITY, MOST_SENSITIVITY = 0.35, 1.4, 2.5
"""The test beds have up to about 2. Where none is measured, the rough bed's stands in."""

GUIDED_ROUGHNESS = 0.75
"""CFG raises the roughness by this power of the norm of its weights, and not the sensitivity."""

FITTED_TOKENS = 32_760
"""The size of those videos. From this size up, the sensitivity comes from the roughness alone."""

# Fitted on both test beds at 4,160 tokens: the same four schedules, three prompts.

SMALL_VIDEO_SENSITIVITY = 0.8
"""These videos had a sensitivity between 0.55 and 1.3, which did not follow their roughness."""

# Measured on the distilled rough test bed at 480p: 8 steps with CFG 5, three prompts.

TRAINED_SHARING = 0.12
"""The least by which one selection for all CFG branches changed a trained model's final latents."""

# Fitted on both test beds at 3,120 tokens: the same four schedules, one prompt.

LAST_MISS, LARGEST_LAST_SIGMA = 0.8, 0.125
"""A forecast of the last step misses by this, times the root of the fall in sigma since the step
before. It is made only below that sigma, which is the largest that was fitted."""

# Fitted on both test beds at 3,120 and 6,240 tokens: 4 and 20 steps without CFG, two prompts.

LARGEST_FALL = 2.0
"""One sparse call lowers the squared error that is expected of a head by at most this factor."""

# Fitted on both test beds at 1,280 tokens: 20 steps without CFG and 40 with it, five prompts.

SHORT_GAP, SHORT_GAP_GROWTH = 0.5, 0.8
"""Below this gap between computed steps, a miss grows with this further power of the gap. The fit
made the three presets measure the same sensitivity for one prompt, and used no true error."""
