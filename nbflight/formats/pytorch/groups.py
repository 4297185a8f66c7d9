"""Works out which of each rank's own group numbers refer to the same process group."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from nbflight.formats.pytorch.dump import Dump, Kind, split_name
from nbflight.recording.model import Group

WORLD = "default_pg"


class Groups:
    """``of[rank][pg_id]`` is an index into ``table``."""

    def __init__(self, dumps: Mapping[int, Dump], world_size: int) -> None:
        self.world = tuple(range(world_size))
        self._numbers: dict[tuple[object, ...], int] = {}
        self.table: list[Group] = []
        self.of: dict[int, dict[int, int]] = {}
        kinds = {
            rank: dict(sorted({kind.pg_id: kind for kind in dump.kinds}.items()))
            for rank, dump in dumps.items()
        }
        generations = {rank: _generations(own) for rank, own in kinds.items()}
        if not any(map(_repeats_a_name, kinds.values())):
            generations = {rank: dict.fromkeys(own, 0) for rank, own in kinds.items()}
        latest = max((max(own.values(), default=0) for own in generations.values()), default=0)
        for rank, dump in dumps.items():
            own_latest = max(generations[rank].values(), default=0)
            shift = 0 if dump.has_first_entry else latest - own_latest  # Its ring may have lost whole worlds.
            self.of[rank] = {
                pg_id: self._number(dump, kind, generations[rank][pg_id] + shift, own_latest + shift)
                for pg_id, kind in kinds[rank].items()
            }
        self._ids: dict[frozenset[int], dict[int, int]] = {}
        for rank, dump in dumps.items():
            ids = self._ids.setdefault(frozenset(dump.status), {})
            ids.update({index: pg_id for pg_id, index in self.of[rank].items()})
        self._by_name = {
            (group.name, group.ranks): index
            for index, group in enumerate(self.table)
            if group.generation == latest
        }

    def _number(self, dump: Dump, kind: Kind, generation: int, latest: int) -> int:
        name, description = kind.group or (str(kind.pg_id), "" if kind.pg_id else WORLD)
        # pg_config is keyed by name, so it describes only the last group to have had that name.
        ranks = dump.config.get(name, ("", ()))[1] if generation == latest else ()
        if description == WORLD:
            ranks = self.world
        identity: object = name
        if kind.group is None and ranks:  # Before names, the members tell groups apart, and then their order.
            identity = sum(
                other == ranks and int(key) < kind.pg_id
                for key, (_, other) in dump.config.items()
                if key.isdecimal()
            )
        backend = split_name(kind.name).backend
        key = identity, ranks, generation, kind.traits.on_host
        if key not in self._numbers:
            self._numbers[key] = len(self.table)
            self.table.append(Group(name, description, ranks, backend, kind.timeout_s, generation=generation))
        return self._numbers[key]

    def without_entries(self, rank: int, dump: Dump) -> dict[int, int]:
        """Like ``of``, for groups that only pg_status counts."""
        found = self._by_order(rank, dump) or self._like_peers(rank, dump)
        return {pg_id: index for pg_id, index in found.items() if pg_id not in self.of[rank]}

    def _by_order(self, rank: int, dump: Dump) -> dict[int, int]:
        """Ids and names count up in one order."""
        names = sorted((name for name in dump.config if _is_counted(name)), key=int)
        pg_ids = sorted(dump.status)
        if len(names) != len(pg_ids) or len(names) != len(dump.config):
            return {}
        found = {
            pg_id: self._by_name.get((name, dump.config[name][1] or self.world))
            for pg_id, name in zip(pg_ids, names, strict=True)
        }
        if any(found.get(pg_id) != index for pg_id, index in self.of[rank].items()):
            return {}
        return {pg_id: index for pg_id, index in found.items() if index is not None}

    def _like_peers(self, rank: int, dump: Dump) -> dict[int, int]:
        """Members that count the same ids have, as a rule, the same id for the group that they share."""
        used = set(self.of[rank].values())
        return {
            pg_id: index
            for index, pg_id in self._ids.get(frozenset(dump.status), {}).items()
            if index not in used and self.table[index].name in dump.config
        }


def _is_counted(name: str) -> bool:
    return name.isdecimal() and len(name) < 9


def _identity(kind: Kind) -> tuple[str, bool]:
    """A group that has both backends is recorded as two."""
    return kind.group[0] if kind.group else str(kind.pg_id), kind.traits.on_host


def _repeats_a_name(kinds: Mapping[int, Kind]) -> bool:
    return len(set(map(_identity, kinds.values()))) < len(kinds)


def _generations(kinds: Mapping[int, Kind]) -> dict[int, int]:
    """The generation of each group. A name that does not count up marks a newly initialised world."""
    generations = {}
    generation = 0
    highest = -1
    seen: set[tuple[str, bool]] = set()
    for pg_id, kind in kinds.items():
        name, _ = key = _identity(kind)
        if key in seen or (_is_counted(name) and int(name) < highest):
            generation = generation + 1
            highest = -1
            seen = set()
        seen.add(key)
        highest = int(name) if _is_counted(name) else highest
        generations[pg_id] = generation
    return generations


def implied_world_size(dumps: Mapping[int, Dump]) -> int:
    """Estimates the world size of Gloo's dumps, taking groups of one description for a mesh's rows."""
    sizes = Counter(
        group for dump in dumps.values() for group in {kind.group for kind in dump.kinds} if group
    )
    rows: dict[str, list[int]] = {}
    for (_, description), size in sizes.items():
        if description not in ("", "undefined", WORLD):
            rows.setdefault(description, []).append(size)
    grids = [
        len(row) * max(row)
        for row in rows.values()
        if sum(row) == len(dumps) and len(row) * max(row) == sum(row) + 1
    ]
    if len(grids) > 1:
        return max(grids)
    # A rank cannot hang alone in a group. If its partner has used that before, the partner's dump is lost.
    is_alone = any(sizes[group] == 1 for dump in dumps.values() for group in dump.stuck_after_use())
    return len(dumps) + (
        is_alone and all(dump.has_first_entry and not dump.is_empty for dump in dumps.values())
    )
