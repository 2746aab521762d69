"""Find the fewest bits that keep a quality, in a few trials.

A trial gives the share of the allowed error that it uses. That is the activations' floor, plus a multiple of the
weights' forecast error.
"""

import bisect
import math
from collections.abc import Callable

from lowvit.quant.quantizer import MAX_BITS

SPARED_ERRORS = 1.28  # standard errors, so that chance passes a model that is just over the limit one time in ten
FIRST_BITS = 4.5
_CHOICES = [hundredths / 100 for hundredths in range(100, 100 * MAX_BITS + 1)]
_MOST_TRIALS = 5
_AIM = 0.94  # of the limit, since a trial that just fails is wasted
_CLOSE = 1.015  # the ratio of sizes between which no other is worth the time
_FLOOR = 0.15  # of the limit, until two trials show it
_FURTHEST = 16  # times the error, from one trial to the next
_PROBE = 0.2  # bits
_SLIGHT = 0.1  # of an error
Trials = dict[float, float]  # shares, by bits


def best_of(trials: Trials) -> float:
    """The smallest that passes, or else the smallest that is all but the closest to float."""
    least = min(trials.values())
    return min(bits for bits, share in trials.items() if share <= (1 if least <= 1 else least * (1 + _SLIGHT)))


def _allowed_harm(points: list[tuple[float, float]]) -> float:
    """``points`` are each trial's forecast error and share, the smallest error first."""
    failing = next((index for index, (_, share) in enumerate(points) if share > 1), len(points))
    if 0 < failing < len(points):
        (low, under), (high, over) = points[failing - 1 : failing + 1]
        return low + (high - low) * max(_AIM - under, 0) / (over - under)
    (weight_error, share), *others = points if failing == 0 else points[::-1]
    floor = _FLOOR * min(share, 1)
    if others and (slope := (others[0][1] - share) / ((others[0][0] - weight_error) or math.inf)) > 0:
        floor = max(share - slope * weight_error, 0)
    elif others and failing == 0:
        floor = share
    if floor >= _AIM:  # out of reach, so go to where more bits no longer help
        return weight_error * min(_SLIGHT * floor / max(share - floor, 1e-30), 1 / 4)
    return weight_error * min((_AIM - floor) / max(share - floor, 1e-30), _FURTHEST)


def next_bits(trials: Trials, forecast: Callable[[float], float]) -> float | None:
    """The next to try, if another is worth its time."""
    if not trials:
        return FIRST_BITS
    passing = min((bits for bits, share in trials.items() if share <= 1), default=None)
    points = sorted((forecast(bits), share) for bits, share in trials.items())
    is_last = len(trials) == _MOST_TRIALS - 1
    allowed = _allowed_harm(points) / (2 if is_last and not passing else 1)
    bits = _CHOICES[bisect.bisect_left(_CHOICES, True, hi=len(_CHOICES) - 1, key=lambda b: forecast(b) <= allowed)]
    if passing and len(trials) == 1:  # it may be all floor, which only a second trial shows
        bits = min(bits, round(passing - _PROBE, 2))
    is_known = any(math.isclose(forecast(bits), weight_error, rel_tol=0.01) for weight_error, _ in points)
    return None if is_known or len(trials) >= _MOST_TRIALS or (passing and _CLOSE * bits > passing) else bits
