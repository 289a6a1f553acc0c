"""What the commands that read a run of any task share."""

from collections.abc import Collection, Sequence

from seqjax.errors import UsageError
from seqjax.settings import Settings, as_flag
from seqjax.training.devices import DeviceConfig

_ALWAYS = {"workdir", "test", "input", *DeviceConfig().as_dict()}


def check_flags(groups: Sequence[Settings], applicable: Collection[str], workdir: str, kind: str) -> None:
    """Refuses the flags that mean nothing to a run of this `kind`."""
    idle = [
        as_flag(item.name, value)
        for group in groups
        for item in group.declarations()
        if (value := getattr(group, item.name)) != item.default and item.name not in {*_ALWAYS, *applicable}
    ]
    if idle:
        others = f". It takes {', '.join(f'--{name}' for name in applicable)}" if applicable else ""
        raise UsageError(
            f"{workdir} holds {kind}, to which these flags do not apply: {' '.join(idle)}{others}"
        )
