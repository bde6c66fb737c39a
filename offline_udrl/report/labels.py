"""Labels that tell columns and rows apart by the settings in which they differ.

A label keeps its name and its settings apart. Its text is made last, and is never parsed.
"""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from offline_udrl.core.errors import UserError, suggest_names
from offline_udrl.report.names import get_display_name, is_user_method

ABLATIONS = ("mix", "drop_best", "fraction")
ENV_KEY, ENV_KWARGS_PREFIX = "eval.env", "eval.env_kwargs."


class Setting(NamedTuple):
    key: str
    value: Any
    text: str  # the value, with as many digits as tell it from the others


class Title(NamedTuple):
    """What a reader sees, such as `RWR (temperature 0.03)`. LaTeX sets the qualifiers under the name."""

    name: str
    qualifiers: Sequence[str] = ()

    def __str__(self) -> str:
        return f"{self.name} ({', '.join(self.qualifiers)})" if self.qualifiers else self.name


@dataclass(frozen=True)
class Label:
    """A method or a dataset, with the settings that distinguish it from others of its name."""

    name: str
    settings: tuple[Setting, ...] = ()
    is_tuned: bool = False  # only where an untuned method has the same name
    display_name: str | None = None  # from `report.labels`: it replaces the name, and the settings still follow
    display_title: str | None = None  # from `report.labels`: it replaces the name and the settings

    @property
    def text(self) -> str:
        """The form in CSV files, such as `rwr (temperature=0.03)`."""
        return str(Title(self.name, ["tuned"] * self.is_tuned + [f"{key}={text}" for key, _, text in self.settings]))

    @property
    def method_title(self) -> Title:
        phrases = ["tuned"] * self.is_tuned + list(map(_describe_setting, self.settings))
        return Title(self.display_title) if self.display_title else Title(self.method_name, phrases)

    @property
    def method_name(self) -> str:
        """What a reader sees of all the variants of this method."""
        return self.display_name or get_display_name(self.name)

    @property
    def dataset_title(self) -> Title:
        phrases = list(map(_describe_dataset_setting, self.settings))
        return Title(self.display_title) if self.display_title else Title(self.display_name or self.name, phrases)

    def matches(self, pattern: str) -> bool:
        """Return whether `pattern` is this label's name or text, or a shell pattern for its text."""
        return pattern in (self.name, self.text) or fnmatchcase(self.text, pattern)


def build_labels(entries: Sequence[tuple[str, Mapping[str, Any]]], always_shown: Sequence[str] = ()) -> list[Label]:
    """Label each pair of a name and its settings, with every setting in which the entries of that name differ.

    A tuned method is told from the untuned ones of its name by that word alone. Any of the keys `always_shown` is
    shown even where it does not differ.
    """
    groups: dict[tuple[str, bool], list[Mapping[str, Any]]] = defaultdict(list)
    for name, settings in entries:
        groups[name, "tuned" in settings].append(settings)
    texts: dict[tuple[str, bool], dict[str, dict[str, str]]] = defaultdict(dict)
    for group, members in groups.items():
        for key in dict.fromkeys(key for member in members for key in member):
            values = {repr(member[key]): member[key] for member in members if key in member}
            is_partial = not all(key in member for member in members) and not key.startswith(("eval.", "online."))
            if len(values) > 1 or is_partial or key in always_shown:
                texts[group][key] = _format_distinctly(values)
    labels = []
    for name, settings in entries:
        shown = texts[name, is_tuned := "tuned" in settings]
        differing = tuple(
            Setting(key, value, shown[key][repr(value)]) for key, value in settings.items() if key in shown
        )
        labels.append(Label(name, differing, is_tuned and (name, False) in groups))
    return labels


def label_ablation(name: str, ablation: Mapping[str, Any]) -> Label:
    """Return the label of one dataset by itself, which shows only its ablation."""
    return build_labels([(name, ablation)], list(ablation))[0]


def _format_distinctly(values: dict[str, Any]) -> dict[str, str]:
    """Format `values` with the fewest digits, from three, that keep them apart."""
    for digits in range(3, 18):
        texts = {key: format_value(value, digits) for key, value in values.items()}
        if len(set(texts.values())) == len(values):
            break
    return texts


def format_value(value: Any, digits: int = 3) -> str:
    """Format a setting's value compactly. A class or a function goes by its short name."""
    if isinstance(value, dict) and "named" in value:
        return str(value["named"]).rpartition(".")[2]
    if isinstance(value, float):
        return f"{float(f'{value:.{digits}g}'):.15g}" if digits < 16 else repr(value)
    return str(list(value) if isinstance(value, tuple) else value).replace(" ", "")


def format_key(key: str) -> str:
    """Return a setting's key as words."""
    return re.sub(r"[._]", " ", key)


def _describe_setting(setting: Setting) -> str:
    key, value, text = setting
    if key == "eval.greedy":
        return "greedy" if value else "sampled"
    words = format_key("guidance" if key == "eval.guidance" else key)
    if value is None or isinstance(value, bool):
        return words if value else f"no {words}"
    is_layer_list = key.endswith("hidden") and isinstance(value, list | tuple)
    return f"{words} {'×'.join(map(str, value)) if is_layer_list else text}"


def _describe_dataset_setting(setting: Setting) -> str:
    match setting.key:
        case "fraction":
            return f"{100 * setting.value:.3g}% of episodes"
        case "drop_best":
            return f"best {100 * setting.value:.3g}% dropped"
        case "mix":
            return f"mixed with {setting.text}"
        case key if key == ENV_KEY:
            return f"scored in {setting.text}"
        case key if key.startswith(ENV_KWARGS_PREFIX):
            return f"scored with {key.removeprefix(ENV_KWARGS_PREFIX)}={setting.text}"
    return _describe_setting(setting)


def rank_labels(setting_name: str, patterns: Sequence[str], labels: Sequence[Label]) -> dict[str, int]:
    """Select and order `labels` by the `patterns` of `report.<setting_name>`.

    Returns:
        By the text of each label that matches, the index of the first pattern that it does. With no patterns, all
        labels have the index 0.
    """
    for pattern in patterns:
        if not any(label.matches(pattern) for label in labels):
            advice = suggest_names(pattern, {label.text for label in labels})
            raise UserError(f"report.{setting_name} has {pattern}, which matches no run. {advice}")
    indexed = list(enumerate(patterns or ["*"]))
    return {label.text: index for index, pattern in reversed(indexed) for label in labels if label.matches(pattern)}


def rename_label(label: Label, replacements: Mapping[str, str]) -> Label:
    """Apply `report.labels`. A key that is the name replaces that alone, and any other match replaces the title."""
    titles = (text for key, text in replacements.items() if key != label.name and _is_renamed_by(label, key))
    return dataclasses.replace(label, display_name=replacements.get(label.name), display_title=next(titles, None))


def check_replacements(replacements: Mapping[str, str], labels: Sequence[Label]) -> None:
    """Raise `UserError` for a key of `report.labels` that is no built-in method and matches none of `labels`."""
    for key in filter(is_user_method, replacements):
        if not any(_is_renamed_by(label, key) for label in labels):
            advice = suggest_names(key, {label.text for label in labels})
            raise UserError(f"report.labels has {key}, which matches no method and no dataset. {advice}")


def check_distinct_titles(labels: Sequence[Label], get_title: Callable[[Label], Title]) -> None:
    """Raise `UserError` if `report.labels` gives two of `labels` one title."""
    labels_by_title: dict[str, Label] = {}
    for label in labels:
        first = labels_by_title.setdefault(title := str(get_title(label)), label)
        if first != label and any(item.display_name or item.display_title for item in (first, label)):
            raise UserError(f"report.labels calls both {first.text} and {label.text} {title!r}. Give each its own.")


def _is_renamed_by(label: Label, key: str) -> bool:
    """A key may also be the title as a table shows it."""
    return label.matches(key) or key in (str(label.method_title), str(label.dataset_title))
