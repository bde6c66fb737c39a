"""The names of a report's files, so that a collision with the user's files is found before training."""

_ALWAYS = (
    "episodes.csv summary.csv runs.csv tuning.csv losses.csv report.html table.tex table.md table.csv commands.tex "
    "commands.md comparisons.tex comparisons.md comparisons.csv command_curves.png command_curves.pdf "
    "learning_curves.png learning_curves.pdf settings.tex settings.md"
)
_BY_FEATURE = {
    "search": "trials.csv",
    "metrics": "metrics.csv metrics.png metrics.pdf",
    "against": "sweep.csv sweep.png sweep.pdf",
    "horizons": "grid.csv heat_map.png heat_map.pdf",
    "checkpoints": "score_curves.csv score_curves.png score_curves.pdf",
    "online": "learning.csv",
    "several_datasets": "iqm.csv improvement.csv intervals.png intervals.pdf profiles.png profiles.pdf",
}
FEATURES = tuple(_BY_FEATURE)


def list_report_files(*features: str) -> list[str]:
    """Return the files that any report may write, and those that each of `features`, from `FEATURES`, adds."""
    return " ".join([_ALWAYS, *(_BY_FEATURE[feature] for feature in features)]).split()
