"""What `prepare` should write, event by event in plain Python, as its guide words it."""

from statistics import fmean
from typing import NamedTuple

SPLITS = ("train", "valid", "test")


class Event(NamedTuple):
    time: float  # with no --time, its position
    position: int
    user: object
    item: object
    rating: object


def split_of(event, events, shares):
    if shares:
        times = sorted((x.time for x in events), reverse=True)
        valid, test = (times[max(round(x * len(times)), 1) - 1] for x in (sum(shares), shares[1]))
        return "test" if event.time >= test else "valid" if event.time >= valid else "train"
    own = sorted(x for x in events if x.user == event.user)
    held_out = dict(zip(own[-2:], SPLITS[1:], strict=True)) if len(own) >= 3 else {}
    return held_out.get(event, "train")


def past(event, events):
    return sorted(x for x in events if x.user == event.user and x.time < event.time)


def expected_rows(events, task, shares, max_length, has_time):
    """Return each split's rows, by the positions of their events."""
    found = {}
    for split in SPLITS:
        own = sorted(x for x in events if split_of(x, events, shares) == split)
        if task == "next_item":
            own = [*{x.user: x for x in own}.values()]
            if split == "train":
                own = [label for last in own for label in window_labels(last, events, max_length)]
        found[split] = {x.position: row(x, events, task, split, max_length, has_time) for x in own}
    return found


def window_labels(label, events, max_length):
    while history := past(label, events)[-max_length:]:
        yield label
        label = history[0]


def row(event, events, task, split, max_length, has_time):
    before = past(event, events)
    history = before if task == "next_item" and split != "train" else before[-max_length:]
    found = event._asdict() | {
        "history": [x.item for x in history],
        "history_rating": [x.rating for x in history],
    }
    if not has_time:
        del found["time"]
    if task == "next_item":
        return found | ({"history_time": [x.time for x in history]} if has_time else {})
    found["n_prior"] = len(before)
    found["prior_mean_rating"] = fmean(x.rating for x in before) if before else None
    if task == "retrieval":
        seen = [] if split == "train" else list(dict.fromkeys(x.item for x in before))
        return found | {"seen": seen}
    earlier = [x for x in events if x.item == event.item and x.time < event.time]
    return found | {"item_n_prior": len(earlier), "odd": event.position % 2}
