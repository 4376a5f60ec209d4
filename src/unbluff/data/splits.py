"""Order-independent splits in which no question or context occurs in two parts."""

import hashlib
from collections.abc import Sequence

from unbluff.data.deduplication import normalize_for_deduplication
from unbluff.data.rows import Row, normalize_answer

Group = list[Row]


def hash_texts(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def group_dependent_rows(rows: Sequence[Row]) -> list[Group]:
    """Group rows that transitively share a question or a context. The order is pseudorandom and fixed."""
    parents: dict[str, str] = {}

    def find_root(key: str) -> str:
        while parents.setdefault(key, key) != key:
            parents[key] = parents[parents[key]]
            key = parents[key]
        return key

    for row in rows:
        if row.context:
            # Contexts that differ only in punctuation are still dependent.
            context_root = find_root("passage " + normalize_answer(row.context))
            parents[context_root] = find_root(normalize_for_deduplication(row.question))
    groups: dict[str, Group] = {}
    for row in sorted(rows, key=_hash_row):
        groups.setdefault(find_root(normalize_for_deduplication(row.question)), []).append(row)
    return sorted(groups.values(), key=hash_group)


def hash_group(group: Group) -> str:
    """Hash the group's first row again. The rows' minimum hash would sort large groups first."""
    first_row = min(group, key=_hash_row)
    return hash_texts("group", first_row.question, first_row.context or "")


def _hash_row(row: Row) -> str:
    return hash_texts(row.question, row.context or "")


def split_groups(groups: Sequence[Group], holdout_fraction: float) -> tuple[list[Group], list[Group]]:
    """Return the training groups and the last `holdout_fraction` of `groups`."""
    train_count = len(groups) - round(len(groups) * holdout_fraction)
    return list(groups[:train_count]), list(groups[train_count:])


def split_into_folds(groups: Sequence[Group], fold_count: int = 2) -> list[list[Group]]:
    """Assign `groups` to `fold_count` folds in round-robin order."""
    return [list(groups[start::fold_count]) for start in range(fold_count)]


def sample_rows(rows: Sequence[Row], limit: int | None) -> list[Row]:
    """Return a deterministic random sample of at most `limit` rows, in their original order.

    A larger sample contains every smaller one.
    """
    order = sorted(
        range(len(rows)), key=lambda i: hash_texts("sample", rows[i].question, rows[i].context or "")
    )
    return [rows[index] for index in sorted(order[:limit])]


def flatten_groups(groups: Sequence[Group]) -> list[Row]:
    return [row for group in groups for row in group]
