"""How each method is named and drawn, the same in every table and figure."""

import zlib
from collections.abc import Sequence

from offline_udrl.store.records import VariantRecord

# Colours are from Okabe and Ito's and from Paul Tol's colour-blind-safe palettes.
_BUILTIN = {
    "bc": ("BC", "#777777"),
    "filtered_bc": ("Filtered BC", "#E69F00"),
    "rwr": ("RWR", "#009E73"),
    "rvs": ("RvS", "#CC79A7"),
    "rcp": ("RCP", "#56B4E9"),
    "udrl": ("UDRL", "#0072B2"),
    "udrl_concatenated": ("UDRL, concatenated", "#44AA99"),
    "udrl_no_horizon": ("UDRL, no horizon", "#AA4499"),
    "udrl_shuffled": ("UDRL, shuffled", "#DDCC77"),
    "udrl_guarded": ("Guarded UDRL", "#D55E00"),
    "udrl_q": ("UDRL-Q", "#EE3377"),
    "early_stop": ("Early stop", "#000000"),
    "udrl_flow": ("Flow UDRL", "#88CCEE"),
    "bc_no_goal": ("BC, no goal", "#BBBBBB"),
    "gcsl": ("GCSL", "#117733"),
    "eudrl": ("eUDRL", "#CC6677"),
    "dt": ("DT", "#332288"),
    "decision_diffuser": ("Decision Diffuser", "#663333"),
    "cql": ("CQL", "#882255"),
    "iql": ("IQL", "#999933"),
    "td3_bc": ("TD3+BC", "#5C4B3B"),
    "rebrac": ("ReBRAC", "#004488"),
}
# Built-in classes, in lower case, that are not named as their method is.
_NAMES_BY_CLASS = {"guardedudrl": "udrl_guarded", "flowudrl": "udrl_flow", "qudrl": "udrl_q"}
USER_COLOURS = ("#E4002B", "#7B2FF7", "#00A6A6", "#8C510A", "#C000C0", "#225555", "#5FA800", "#1F3FFF", "#A50F15")


def get_sort_index(name: str) -> int:
    """Return the position of a method's columns. The user's methods come last."""
    return list(_BUILTIN).index(name) if name in _BUILTIN else len(_BUILTIN)


def is_user_method(name: str) -> bool:
    return name not in _BUILTIN


def assign_colours(configs: Sequence[VariantRecord]) -> dict[str, str]:
    """Choose colours that depend on a method's name, and not on the other methods, unless two would be equal.

    A built-in class under another name has that class's colour. Any other method has the one that its name hashes to.
    If that colour is taken by a built-in method or by one that was run earlier, it gets the next free one.

    Args:
        configs: Every variant of the output directory.

    Returns:
        A colour by the name of each method.
    """
    colours = {config.name: _BUILTIN[config.name][1] for config in configs if config.name in _BUILTIN}
    names_by_class = {name.replace("_", ""): name for name in _BUILTIN} | _NAMES_BY_CLASS
    for config in sorted(configs, key=lambda config: (config.created, config.name)):
        start = zlib.crc32(config.name.encode()) % len(USER_COLOURS)
        choices = [*USER_COLOURS[start:], *USER_COLOURS[:start]]
        if "code" not in config.method and (name := names_by_class.get(config.method.get("class", "").lower())):
            choices.insert(0, _BUILTIN[name][1])
        colours.setdefault(config.name, next((item for item in choices if item not in colours.values()), choices[0]))
    return colours


def get_display_name(name: str) -> str:
    """Return a method's name in tables and figures. A name of the user's stays as they wrote it."""
    return _BUILTIN[name][0] if name in _BUILTIN else name
