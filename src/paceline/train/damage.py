"""Images that can't be decoded: each is named once, and too many stop the run."""

from collections.abc import Callable

from paceline.data.loader import Loader
from paceline.data.source import tolerated
from paceline.errors import InputError
from paceline.kv.group import Group
from paceline.train.resident import Resident


class DamageList:
    def __init__(self, group: Group, say: Callable[[str], None]) -> None:
        self._group, self._say = group, say
        self.known: dict[str, set[int]] = {"train": set(), "val": set()}

    def __len__(self) -> int:
        return sum(map(len, self.known.values()))

    def collect(self, role: str, loader: Loader | Resident) -> None:
        """Learn what all ranks have met since the last call. Collective."""
        known, source = self.known[role], loader.source
        new = [item for item in list(loader.damaged.items()) if item[0] not in known]
        for found in self._group.gather(new):
            for index, reason in found:
                if index in known:
                    continue
                known.add(index)
                if len(known) > tolerated(len(source)):
                    raise InputError(
                        f"at least {len(known)} of the {len(source)} images in {source.path} are damaged, which "
                        f"is too many to skip. One is {source.describe(index)}: {reason}. Repair or remove them."
                    )
                self._say(f"Skipping the damaged image {source.describe(index)}: {reason}")
