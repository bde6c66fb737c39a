"""The d3rlpy contender. It runs in its own environment, on the file of `samples.write_d3rlpy_arrays`."""

import time
from typing import Any

import d3rlpy
import gymnasium as gym
import h5py
import numpy as np
from d3rlpy import algos, optimizers, preprocessing
from harness import serve_call


def _load_buffer(data: str) -> tuple[Any, dict[str, Any]]:
    stored, episodes = dict(np.load(data)), []
    stops = np.cumsum(stored["lengths"])
    for start, stop, terminal in zip(stops - stored["lengths"], stops, stored["terminal"], strict=True):
        columns = stored["observations"][start:stop], stored["actions"][start:stop], stored["rewards"][start:stop, None]
        episodes.append(d3rlpy.dataset.Episode(*columns, terminated=bool(terminal)))
    return d3rlpy.dataset.create_infinite_replay_buffer(episodes), stored


def _create_algorithm(
    method: str, stored: dict[str, Any], settings: dict[str, Any], train: dict[str, Any], time_limit: int = 1000
) -> Any:
    discrete = stored["actions"].dtype.kind == "i"
    encoder = d3rlpy.models.VectorEncoderFactory(train.get("hidden", [256, 256]))
    observations, updates = stored["observations"], train.get("updates", 1000)
    learning_rate = train.get("learning_rate", 3e-4)
    policy_rate = learning_rate * 0.333  # CQL's
    shared = {
        "batch_size": train.get("batch_size", 64 if method == "DT" else 256),
        "observation_scaler": preprocessing.StandardObservationScaler(
            mean=observations.mean(0), std=observations.std(0)
        ),
    }
    if not discrete:
        shared["action_scaler"] = preprocessing.MinMaxActionScaler(minimum=stored["low"], maximum=stored["high"])
    if method == "BC":
        return algos.BCConfig(encoder_factory=encoder, **shared).create()
    if method == "TD3BC":
        return algos.TD3PlusBCConfig(actor_encoder_factory=encoder, critic_encoder_factory=encoder, **shared).create()
    if method == "DT":
        warmup = None if discrete else optimizers.WarmupSchedulerFactory(updates // 10)
        shared |= {
            "encoder_factory": d3rlpy.models.VectorEncoderFactory(
                [settings.get("width", 128)], exclude_last_activation=True
            ),
            "optim_factory": optimizers.AdamWFactory(
                weight_decay=1e-4, clip_grad_norm=0.25, lr_scheduler_factory=warmup
            ),
            "reward_scaler": preprocessing.MultiplyRewardScaler(1 / float(stored["return_deviation"])),
            "position_encoding_type": d3rlpy.PositionEncodingType.SIMPLE,
        }
        sizes = {"context_size": settings.get("context", 20), "num_layers": settings.get("layers", 3), "num_heads": 1}
        if discrete:  # its schedule is built in, and counts tokens
            tokens = updates * shared["batch_size"] * sizes["context_size"]
            shared |= {"warmup_tokens": tokens // 10, "final_tokens": 1000 * tokens, "activation_type": "relu"}
        config_class = algos.DiscreteDecisionTransformerConfig if discrete else algos.DecisionTransformerConfig
        return config_class(learning_rate=learning_rate, max_timestep=time_limit, **sizes, **shared).create()
    if discrete:  # it copies its target whole, at the interval 1 / target_rate
        return algos.DiscreteCQLConfig(
            learning_rate=policy_rate, encoder_factory=encoder, target_update_interval=200, **shared
        ).create()
    shared |= {
        "actor_encoder_factory": encoder,
        "critic_encoder_factory": encoder,
        "critic_learning_rate": learning_rate,
    }
    if method == "CQL":
        rates = {"actor_learning_rate": policy_rate, "temp_learning_rate": policy_rate, "alpha_learning_rate": 0}
        return algos.CQLConfig(n_action_samples=settings.get("samples", 10), **rates, **shared).create()
    return algos.IQLConfig(
        actor_learning_rate=learning_rate,
        actor_optim_factory=optimizers.AdamFactory(lr_scheduler_factory=optimizers.CosineAnnealingLRFactory(updates)),
        value_encoder_factory=encoder,
        reward_scaler=preprocessing.MultiplyRewardScaler(1000 / float(stored["span"])),
        **shared,
    ).create()


def _fit_algorithm(algorithm: Any, buffer: Any, updates: int) -> float:
    """Return the updates per second after the first tenth, with its logging off."""
    times: list[float] = []
    no_logging = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    algorithm.fit(
        buffer,
        n_steps=updates,
        n_steps_per_epoch=updates,
        callback=lambda *_: times.append(time.perf_counter()),
        **no_logging,
    )
    return (updates - 1 - updates // 10) / (times[-1] - times[updates // 10])


def _roll_out(algorithm: Any, env: str, time_limit: int, desired_return: float, reset_seeds: list[int]) -> list[float]:
    simulator, returns = gym.make(env, max_episode_steps=time_limit), []
    for reset_seed in reset_seeds:
        observation, rewards, is_done = simulator.reset(seed=reset_seed)[0], [0.0], False
        if is_transformer := hasattr(algorithm, "as_stateful_wrapper"):
            discrete = isinstance(simulator.action_space, gym.spaces.Discrete)
            actor = algorithm.as_stateful_wrapper(
                desired_return, algos.GreedyTransformerActionSampler() if discrete else None
            )
        while not is_done:
            action = (
                actor.predict(observation, rewards[-1]) if is_transformer else algorithm.predict(observation[None])[0]
            )
            observation, reward, terminated, truncated, _ = simulator.step(action)
            rewards.append(float(reward))
            is_done = terminated or truncated
        returns.append(sum(rewards))
    return returns


def measure_update_rate(data: str, method: str, updates: int) -> float:
    buffer, stored = _load_buffer(data)
    return _fit_algorithm(_create_algorithm(method, stored, {}, {"updates": updates}), buffer, updates)


def measure_image_update_rate(data: str, updates: int) -> float:
    """Return the updates per second of BC on stacks of four frames, at our batch size and feature size."""
    with h5py.File(data) as file:
        columns = file["observations"][:][:, None], file["actions"][:], file["rewards"][:], file["terminals"][:]
    buffer = d3rlpy.dataset.MDPDataset(*columns, transition_picker=d3rlpy.dataset.FrameStackTransitionPicker(4))
    config = algos.DiscreteBCConfig(
        batch_size=64,
        encoder_factory=d3rlpy.models.PixelEncoderFactory(feature_size=256),
        observation_scaler=preprocessing.PixelObservationScaler(),
    )
    return _fit_algorithm(config.create(), buffer, updates)


def measure_dt_rollout_rate(data: str, episodes: int) -> float:
    """Return the steps per second on Pendulum."""
    buffer, stored = _load_buffer(data)
    _fit_algorithm(algorithm := _create_algorithm("DT", stored, {}, {}), buffer, 2)
    start_time = time.perf_counter()
    _roll_out(algorithm, "Pendulum-v1", 200, 0, list(range(episodes)))
    return 200 * episodes / (time.perf_counter() - start_time)


def train_and_score(
    data: str,
    env: str,
    time_limit: int,
    method: str,
    settings: dict[str, Any],
    train: dict[str, Any],
    seed: int,
    reset_seeds: list[int],
) -> float:
    d3rlpy.seed(seed)
    buffer, stored = _load_buffer(data)
    algorithm = _create_algorithm(method, stored, settings, train, time_limit)
    _fit_algorithm(algorithm, buffer, train["updates"])
    return float(np.mean(_roll_out(algorithm, env, time_limit, float(stored["headline"]), reset_seeds)))


if __name__ == "__main__":
    serve_call(globals())
