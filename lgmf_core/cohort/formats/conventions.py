"""Infer a convention that subjects share, in a way that no single subject can change.

A convention, such as the decimal mark, decides how every subject's data is read. If one record
could switch it, that record would move an aggregate by far more than its sensitivity. So between
any two outcomes lies an undecided state, which the caller reports as an error.
"""

from collections import Counter
from collections.abc import Hashable

# Replacing one record moves one vote, so it cannot give a different value this lead.
MIN_LEAD = 2


def infer_convention[Value: Hashable](
    votes: Counter[Value], default: Value, subject_count: int
) -> Value | None:
    """Return the value that all `votes` agree on, `default` without votes, or None if undecided.

    Any value but `default` needs `MIN_LEAD` votes, or those of all `subject_count` subjects.
    """
    if votes.keys() <= {default}:
        return default
    [(value, count), *others] = votes.most_common()
    return value if not others and count >= min(MIN_LEAD, subject_count) else None


def find_stable_majority[Value: Hashable](votes: Counter[Value]) -> Value | None:
    """Return the only value, or the one that leads by `MIN_LEAD`. Otherwise return None."""
    [(value, count), *others] = votes.most_common(2)
    return value if not others or count - others[0][1] >= MIN_LEAD else None
