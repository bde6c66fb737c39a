from dataclasses import dataclass

from offline_udrl.methods.imitation import Imitation


@dataclass(frozen=True, kw_only=True)
class BC(Imitation):
    """Behavioural cloning: maximise log pi(a | s) over every step."""
