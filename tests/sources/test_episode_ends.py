"""Where episodes end, on small files that have each known fault."""

import numpy as np
import pytest
from toys import write_hdf5
from writers import follow_advice

import offline_udrl as udrl
from offline_udrl.data.commands import ReturnStatistics
from offline_udrl.data.dataset import Ending

T, L, C = Ending.TERMINAL, Ending.TIMEOUT, Ending.CUT


def walk(*episodes, without=(), **changes):
    """Columns for episodes given as (length, flag). Each drifts smoothly from a start of its own."""
    lengths = [length for length, _ in episodes]
    observations = np.concatenate([100.0 * (i + 1) + np.arange(n) for i, n in enumerate(lengths)])[:, None]
    flags = np.concatenate([[""] * (length - 1) + [flag] for length, flag in episodes])
    columns = {
        "observations": observations,
        "next_observations": observations + 1,
        "actions": np.zeros_like(observations),
        "rewards": np.ones(len(flags)),
        "terminals": flags == "terminal",
        "timeouts": flags == "timeout",
    }
    return {key: value for key, value in (columns | changes).items() if key not in without}


def read(columns, **options):
    data = udrl.load_dataset(write_hdf5(**columns), **options)
    return list(zip(data.lengths.tolist(), data.endings.tolist(), strict=True))


BARE = ("timeouts", "next_observations")


def test_both_terminals_and_timeouts_end_episodes():
    columns = walk((20, "timeout"), (7, "terminal"), (20, "timeout"), without=["next_observations"])
    assert read(columns) == [(20, L), (7, T), (20, L)]


def test_dropped_timeout_rows_are_found_by_continuity():
    columns = walk((19, ""), (7, "terminal"), (19, ""), (19, ""), (3, "terminal"), without=["timeouts"])
    assert read(columns, time_limit=20) == [(19, L), (7, T), (19, L), (19, L), (3, T)]


def test_stated_limit_splits_a_file_with_no_timeouts_and_the_rule_says_so():
    columns = walk((20, ""), (20, ""), (7, "terminal"), (20, ""), (5, ""), without=BARE)
    assert read(columns, time_limit=20) == [(20, L), (20, L), (7, T), (20, L), (5, C)]
    assert "count" in udrl.load_dataset("data.hdf5", time_limit=20).info.rule


def test_counting_does_not_drift_when_timeout_rows_were_dropped():
    columns = walk(*[(19, "")] * 6, (4, "terminal"), without=BARE)
    assert [length for length, _ in read(columns, time_limit=20)] == [19] * 6 + [4]


@pytest.mark.parametrize("episodes", [[(33, ""), (33, "")], [(50, "")] * 5 + [(3, "terminal")], [(6000, "terminal")]])
def test_ends_that_cannot_be_known_are_refused(episodes):
    with pytest.raises(udrl.UserError, match=r"dataset\.time_limit"):
        read(walk(*episodes, without=BARE))


def test_cut_episodes_give_tuples_but_no_rank():
    columns = walk((20, "timeout"), (9, "timeout"), (5, "terminal"), (20, "timeout"), (12, ""))
    columns["rewards"][20:29] = columns["rewards"][-12:] = 100
    assert read(columns) == [(20, L), (9, C), (5, T), (20, L), (12, C)]
    data = udrl.load_dataset("data.hdf5")
    assert udrl.relabel(data).return_to_go[20] == 900
    assert udrl.inspect(data)["return_max"] == ReturnStatistics.of(data).headline == 20
    assert udrl.FilteredBC(fraction=0.5).step_weights(data)[data.starts].tolist() == [1, 0, 0, 1, 0]


def test_timeouts_before_the_environments_limit_do_not_change_it_unasked():
    columns = walk((200, "timeout"), (30, "terminal"), (200, "timeout"))
    data = follow_advice(write_hdf5(**columns), env="CartPole-v1")
    assert (data.info.env.time_limit, data.complete.all()) == (200, True)
    data = follow_advice("data.hdf5", choice=1, env="CartPole-v1")
    assert (data.info.env.time_limit, data.endings.tolist()) == (500, [C, T, C])


def test_export_that_drops_each_timeouts_row_keeps_the_environments_limit():
    data = udrl.load_dataset(walk((998, ""), (1, ""), (998, ""), (1, ""), without=["timeouts"]), env="Hopper-v5")
    assert (data.info.env.time_limit, data.endings.tolist()) == (1000, [L, C, L, C])


def test_time_limits_stored_as_terminals_are_timeouts():
    columns = walk((20, "terminal"), (7, "terminal"), without=["timeouts"])
    assert read(columns, time_limit=20) == [(20, L), (7, T)]


def test_antmaze_terminals_are_refused_or_split_on_timeouts():
    columns = walk(*[(20, "timeout")] * 3, without=["next_observations"])
    columns["terminals"][12:20] = columns["terminals"][55:] = True
    columns["rewards"] = columns["terminals"].astype(float)
    with pytest.raises(udrl.UserError, match="antmaze"):
        read(columns)
    assert read(columns, ends="timeouts") == [(20, L)] * 3


def test_maze2d_waypoints_are_refused_or_cut_by_count():
    columns = walk((60, ""), without=["next_observations"]) | {"infos/goal": np.zeros((60, 2))}
    columns["timeouts"][[5, 14, 30, 41, 48]] = True
    with pytest.raises(udrl.UserError, match="waypoints"):
        read(columns)
    assert read(columns, ends="limit", time_limit=25) == [(25, L), (25, L), (10, C)]


@pytest.mark.parametrize(
    ("name", "reason"), [("kitchen-mixed-v0", "pays"), ("antmaze-umaze-v2", "goal"), ("maze2d-large-v1", "walk")]
)
def test_families_that_gymnasium_cannot_score_are_refused_by_name(name, reason):
    with pytest.raises(udrl.UserError, match=reason):
        udrl.load_dataset(name)


def test_column_rewards_are_flattened_and_wider_ones_refused():
    assert udrl.load_dataset(walk((4, "terminal"), rewards=np.ones((4, 1)))).returns.tolist() == [4]
    with pytest.raises(udrl.UserError, match=r"rewards have the shape \(4, 2\)"):
        read(walk((4, "terminal"), rewards=np.ones((4, 2))))


def test_scalar_metadata_and_one_step_episodes_are_fine():
    columns = walk((3, "terminal"), (1, "terminal"), (1, "terminal")) | {
        "metadata/algorithm": "SAC",
        "metadata/step": 3,
    }
    assert read(columns) == [(3, T), (1, T), (1, T)]


@pytest.mark.parametrize("block", [1, 8])
def test_interleaved_rows_are_refused(block):
    order = np.arange(160).reshape(4, -1, block).transpose(1, 0, 2).ravel()
    with pytest.raises(udrl.UserError, match="interleaved"):
        read({key: value[order] for key, value in walk(*[(40, "timeout")] * 4).items()})


def test_terminals_after_which_the_episode_goes_on_are_refused():
    columns = walk(*[(10, "terminal")] * 4)
    columns["terminals"][[3, 16, 25]] = True
    assert follow_advice(columns).lengths.tolist() == [10] * 4
    assert follow_advice(columns, choice=1).lengths.tolist() == [4, 6, 7, 3, 6, 4, 10]


def test_unflagged_jump_beside_complete_flags_is_refused():
    columns = walk((20, "timeout"), (3, ""), (20, "timeout"), (20, "timeout"))
    assert follow_advice(columns).endings.tolist() == [L, C, L, L]
    assert follow_advice(columns, choice=1).lengths.tolist() == [20, 23, 20]


def test_flags_inside_groups_are_refused():
    episodes = [walk((10, "timeout"), without=["next_observations"]) for _ in range(3)]
    episodes[1]["terminals"][4] = True
    assert follow_advice(episodes).lengths.tolist() == [10, 10, 10]
    assert follow_advice(episodes, choice=1).lengths.tolist() == [10, 5, 5, 10]


def test_unflagged_early_ends_are_ranked_only_once_the_user_says_what_they_are():
    columns = walk((20, ""), (5, ""), (20, ""), (20, ""), (20, ""), without=["timeouts"], rewards=-np.ones(85))
    columns["rewards"][24] = 100
    assert udrl.inspect(follow_advice(columns, time_limit=20))["return_max"] == 96
    assert udrl.inspect(follow_advice(columns, choice=1, time_limit=20))["return_max"] == -20
    del columns["terminals"]  # a file with no such column cannot flag them
    assert udrl.inspect(udrl.load_dataset(columns, time_limit=20))["return_max"] == 96


@pytest.mark.parametrize("setting", ["flags", "timeouts", "ids", "jumps", "files", "limit"])
def test_setting_whose_evidence_is_absent_is_refused(setting):
    with pytest.raises(udrl.UserError, match=f"dataset.ends={setting} needs"):
        udrl.load_dataset(make_smooth_columns(*[20] * 5), ends=setting)


def test_recurring_ids_with_no_flags_and_no_steps_are_refused():
    columns = make_smooth_columns(5, 6, 7, 8) | {"episode_id": np.repeat([0, 1, 0, 1], [5, 6, 7, 8])}
    assert follow_advice(columns).lengths.tolist() == [5, 6, 7, 8]


def test_equal_observations_and_next_observations_are_named_as_the_cause():
    columns = walk((20, "timeout"), (20, "timeout"))
    with pytest.raises(udrl.UserError, match="are equal in every row"):
        udrl.load_dataset(columns | {"observations": columns["next_observations"]})


def test_last_observation_is_kept_where_the_data_has_it():
    data = udrl.load_dataset(walk((3, "timeout"), (2, "terminal")))
    assert data.next_observations(np.arange(5)).ravel().tolist() == [101, 102, 103, 201, 202]


def make_smooth_columns(*lengths, flag=None):
    """Observations as smooth as a simulator's, which start anew in each episode."""
    rng = np.random.default_rng(0)
    phases = np.concatenate([rng.uniform(0, 6, 3) + 0.05 * np.arange(n)[:, None] for n in lengths])
    columns = {"observations": np.sin(phases), "actions": np.ones((len(phases), 1)), "rewards": -np.ones(len(phases))}
    last = np.isin(np.arange(len(phases)), np.cumsum(lengths) - 1)
    return columns | ({flag: last} if flag else {})


def test_next_observations_that_are_only_shifted_do_not_stop_the_count():
    columns = make_smooth_columns(200, 200, 200)
    assert read(columns | {"next_obs": np.roll(columns["observations"], -1, 0)}, env="Pendulum-v1") == [(200, L)] * 3


def test_count_that_misses_the_resets_is_refused():
    assert follow_advice(make_smooth_columns(*[100] * 8), env="Pendulum-v1").lengths.tolist() == [100] * 8
    assert follow_advice(make_smooth_columns(*[100] * 20)).lengths.tolist() == [100] * 20
    with pytest.raises(udrl.UserError, match="runs for 876 steps with no end marked"):
        read(make_smooth_columns(133, 171, 90, 187, 155, 140), env="Pendulum-v1")


def test_unfilled_buffers_tail_is_not_the_best_episode():
    columns = {
        key: np.concatenate([item, np.zeros_like(item)])
        for key, item in make_smooth_columns(*[50] * 3, flag="timeouts").items()
    }
    assert read(columns) == [(50, L)] * 3


def test_interleaved_rows_are_refused_without_next_observations():
    order = np.arange(800).reshape(4, -1).T.ravel()
    with pytest.raises(udrl.UserError, match="interleaved from 4"):
        read({key: item[order] for key, item in make_smooth_columns(*[100] * 8, flag="dones").items()})


def test_episode_ids_may_start_again_in_a_second_log():
    columns = make_smooth_columns(5, 6, 7, 8, flag="dones") | {"episode_id": np.repeat([0, 1, 0, 1], [5, 6, 7, 8])}
    assert [length for length, _ in read(columns)] == [5, 6, 7, 8]


def test_constant_discount_does_not_cancel_the_terminals():
    columns = make_smooth_columns(5, 6, 7, flag="dones") | {"discount": np.full(18, 0.99)}
    assert read(columns, time_limit=20) == [(5, T), (6, T), (7, T)]


def test_unfinished_episodes_of_several_logs_are_cut_with_no_known_limit():
    columns = walk((9, "terminal"), (3, ""), (8, "terminal"), (12, "timeout"), (2, ""), without=["next_observations"])
    columns["episode"] = np.repeat([0, 1, 0, 1, 2], [9, 3, 8, 12, 2])
    assert read(columns) == [(9, T), (3, C), (8, T), (12, L), (2, C)]


def test_short_last_episode_with_no_flags_does_not_set_the_best_return():
    columns = make_smooth_columns(*(lengths := [20, 25, 22, 3])) | {"episode": np.repeat(range(4), lengths)}
    assert udrl.inspect(udrl.load_dataset(columns))["return_max"] == -20
    assert udrl.inspect(udrl.load_dataset(columns, unflagged_ends="terminal"))["return_max"] == -3


def test_newest_first_rows_are_refused_and_then_reversed():
    columns = make_smooth_columns(20, 25, 22, flag="dones") | {"t": np.arange(67) / 10}
    data = follow_advice({name: column[::-1] for name, column in columns.items()})
    assert data.lengths.tolist() == [20, 25, 22] and np.allclose(data.observations, columns["observations"])


def test_gaps_in_the_step_counter_are_refused():
    columns = make_smooth_columns(20, 20) | {"episode": np.arange(40) // 20, "t": np.arange(40) % 20}
    with pytest.raises(udrl.UserError, match="skips values 1 times"):
        udrl.load_dataset({name: np.delete(column, 7, axis=0) for name, column in columns.items()})


def test_timeout_column_that_means_something_else_is_refused():
    columns = make_smooth_columns(20, 25, 22, flag="done") | {"timeout": np.isin(np.arange(67), [30, 50])}
    assert follow_advice(columns).lengths.tolist() == [20, 25, 22]
