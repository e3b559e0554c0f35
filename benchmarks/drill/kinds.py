"""Which faults each scenario has and how often, and the order in which a run gets them."""

import signal
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from random import Random

from benchmarks.drill import faults
from benchmarks.drill.run import DrillRun
from benchmarks.drill.scenarios import Scenario
from benchmarks.drill.traps import Moment


@dataclass(frozen=True)
class FaultKind:
    """A kind of fault, and how often it comes up in the runs of which scenarios."""

    name: str
    strike: Callable[[DrillRun, Random], str]
    scenarios: Collection[Scenario]
    weight: int = 1
    restarts: bool = False  # the workers, or the driver and so them too
    needs_restart: bool = False  # it strikes in the one that the fault before it has caused


_EPOCHS = (Scenario.EPOCHS, Scenario.NODES)
_FOLLOWED = (Scenario.LIVE, Scenario.S3)
_ON_CPU = (*_EPOCHS, *_FOLLOWED)
_ON_DISK = (*_EPOCHS, Scenario.LIVE)  # where files prove a moment, and a disk can be full
_LIVE = (Scenario.LIVE,)


def _trapped(victim: str, moment: Moment, scenarios: Collection[Scenario]) -> FaultKind:
    name = f"kill-{victim}-{moment.name.lower().replace('_', '-')}"
    strike = partial(faults.kill_at, moment, victim)
    return FaultKind(name, strike, scenarios, restarts=True, needs_restart=moment is Moment.RESTORE)


# The kinds that cost no restart come up more often.
KINDS = {
    kind.name: kind
    for kind in [
        FaultKind("kill-worker", faults.kill_worker, _ON_CPU, restarts=True),
        _trapped("worker", Moment.SAVE, _ON_DISK),
        _trapped("worker", Moment.MERGED_SAVE, _EPOCHS),
        _trapped("worker", Moment.FULL_SAVE, _EPOCHS),
        _trapped("worker", Moment.PUBLISHING, _LIVE),
        _trapped("worker", Moment.RESTORE, _ON_CPU),
        _trapped("worker", Moment.GRAPH, [Scenario.GRAPHS]),
        FaultKind("kill-driver", faults.kill_driver, _ON_CPU, restarts=True),
        FaultKind("kill-driver-start", faults.kill_starting_driver, _ON_CPU, 1, True, True),
        _trapped("driver", Moment.BEFORE_MANIFEST, _ON_DISK),
        _trapped("driver", Moment.AFTER_MANIFEST, _EPOCHS),
        _trapped("driver", Moment.REMOVAL, _EPOCHS),
        _trapped("driver", Moment.OLD_CHAIN, _ON_DISK),
        _trapped("driver", Moment.BEFORE_INDEX, _LIVE),
        _trapped("driver", Moment.AFTER_INDEX, _FOLLOWED),
        _trapped("driver", Moment.EXPORT, _FOLLOWED),
        _trapped("driver", Moment.BEFORE_GROUP, _LIVE),
        _trapped("driver", Moment.AFTER_GROUP, _LIVE),
        FaultKind(
            "stop-driver", partial(faults.kill_driver, number=signal.SIGTERM), _ON_CPU, 1, True
        ),
        FaultKind("kill-reader", faults.kill_reader, _FOLLOWED, 2),
        FaultKind("kill-server", faults.kill_server, _FOLLOWED, 2),
        FaultKind("lose-node", faults.lose_node, [Scenario.NODES], 6, restarts=True),
        FaultKind(
            "freeze-worker", partial(faults.kill_worker, number=signal.SIGSTOP), _ON_CPU, 1, True
        ),
        FaultKind("freeze-reader", partial(faults.kill_reader, number=signal.SIGSTOP), _FOLLOWED),
        FaultKind("pause-worker", partial(faults.pause, "Worker"), _ON_CPU, 2),
        FaultKind("pause-driver", partial(faults.pause, "driver"), _ON_CPU, 2),
        FaultKind("pause-reader", partial(faults.pause, "Reader"), _FOLLOWED),
        FaultKind("pause-server", partial(faults.pause, "server"), _FOLLOWED),
        FaultKind("s3-outage", partial(faults.outage, (0.2, 3)), [Scenario.S3], 12),
        FaultKind("s3-long-outage", partial(faults.outage, (11, 15)), [Scenario.S3], 2),
        FaultKind("full-disk-checkpoints", faults.fill_checkpoints_disk, _ON_DISK, restarts=True),
        FaultKind("full-disk-publishing", partial(faults.fill_disk, "model"), _LIVE, 3),
        FaultKind("full-disk-journal", partial(faults.fill_disk, "run/following"), _LIVE, 2),
        FaultKind("full-disk-cache", partial(faults.fill_disk, "run/cache"), _LIVE, 2),
        FaultKind("damage-checkpoint", faults.damage_checkpoint, _ON_CPU),
        FaultKind("damage-delta", partial(faults.damage_version, "delta"), _FOLLOWED, 2),
        FaultKind("damage-export", partial(faults.damage_version, "full"), _FOLLOWED),
        FaultKind("damage-index", faults.damage_index, _FOLLOWED),
        FaultKind("damage-cache", faults.damage_cache, _LIVE, restarts=True),
        FaultKind("damage-input", faults.damage_input, _FOLLOWED, 3),
    ]
}


def plan(scenario: Scenario, count: int, rng: Random) -> list[FaultKind]:
    """Deal so many faults from shuffled decks, each of which has every kind by its weight."""
    deck = [x for x in KINDS.values() if scenario in x.scenarios for _ in range(x.weight)]
    dealt: list[FaultKind] = []
    while len(dealt) < count:
        order = [x for x in rng.sample(deck, len(deck)) if not x.needs_restart]
        for kind in (x for x in deck if x.needs_restart):
            order.insert(rng.choice([n + 1 for n, x in enumerate(order) if x.restarts]), kind)
        dealt += order
    return dealt[:count]
