"""The figure of the tabular recursions."""

import itertools

import pandas as pd
import seaborn as sns
from matplotlib.lines import Line2D

from offline_udrl.report import style
from offline_udrl.report.plot_styles import DASHES

_MEASURES = {"rmsve": "RMSVE", "policy_distance": "Distance to the optimal policy", "objective": "Objective J"}


def plot_recursions(frame: pd.DataFrame) -> dict[str, bytes]:
    """Return the figure's files by name. It has a colour for each MDP and a dash for each recursion."""
    colours = dict(zip(frame["mdp"].unique(), itertools.cycle(sns.color_palette("colorblind"))))
    dashes = dict(zip(frame["method"].unique(), itertools.cycle(DASHES)))
    with style.use_paper_style():
        figure, axes = style.create_panels(list(_MEASURES.values()), x="Iteration")
        for (mdp, method), rows in frame.groupby(["mdp", "method"], sort=False):
            for axis, measure in zip(axes, _MEASURES, strict=True):
                axis.plot(rows["iteration"], rows[measure], color=colours[mdp], linestyle=dashes[method])
                axis.locator_params(axis="x", integer=True)
            axes[-1].plot(
                rows["iteration"].max(), rows["optimal_objective"].max(), "*", color=colours[mdp], markersize=7
            )
        handles = {name: Line2D([], [], color=shade) for name, shade in colours.items()}
        handles |= {name: Line2D([], [], color="black", linestyle=dash) for name, dash in dashes.items()}
        style.add_legend(figure, handles | {"optimum": Line2D([], [], color="black", marker="*", linestyle="")})
        return style.render_figure(figure, "iterations")
