"""The fastest peer: JAX and Optax, with the seeds under vmap and many updates in each call of a jitted scan."""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import serve_call

SCAN_LENGTH, BATCH_SIZE, HIDDEN = 200, 256, (256, 256)
Arrays = dict[str, Any]


def init_mlp(key: Any, input_dim: int, output_dim: int) -> list[Any]:
    return [
        (jax.random.normal(jax.random.fold_in(key, index), (fan_in, fan_out)) / fan_in**0.5, jnp.zeros(fan_out))
        for index, (fan_in, fan_out) in enumerate(itertools.pairwise((input_dim, *HIDDEN, output_dim)))
    ]


def apply_mlp(layers: list[Any], x: Any, dtype: Any) -> Any:
    for index, (weight, bias) in enumerate(layers):
        x = (jax.nn.relu(x) if index else x).astype(dtype) @ weight.astype(dtype) + bias.astype(dtype)
    return x.astype(jnp.float32)


def compute_bc_loss(parameters: Arrays, target: Any, batch: Arrays, dtype: Any) -> Any:
    return jnp.square(apply_mlp(parameters["policy"], batch["states"], dtype) - batch["actions"]).mean()


def compute_iql_loss(parameters: Arrays, target: Any, batch: Arrays, dtype: Any) -> Any:
    """The same networks and losses as our IQL, in one gradient step. The twin critics run under vmap."""
    forward, stop_gradient = functools.partial(apply_mlp, dtype=dtype), jax.lax.stop_gradient
    pairs, forward_twins = jnp.hstack([batch["states"], batch["actions"]]), jax.vmap(forward, (0, None))
    next_values = stop_gradient(forward(parameters["value"], batch["next_states"])[:, 0])
    backup = batch["rewards"] + 0.99 * (1 - batch["terminals"]) * next_values
    advantage = forward_twins(target, pairs)[..., 0].min(0) - forward(parameters["value"], batch["states"])[:, 0]
    value_loss = jnp.where(advantage < 0, 0.3, 0.7) * advantage**2
    critic_loss = jnp.square(forward_twins(parameters["critics"], pairs)[..., 0] - backup).sum(0)
    errors = jnp.square(forward(parameters["policy"], batch["states"]) - batch["actions"]).mean(-1)
    return (value_loss + critic_loss + jnp.exp(3 * stop_gradient(advantage)).clip(max=100) * errors).mean()


@functools.partial(jax.jit, static_argnums=3)
def sample_block(key: Any, data: Arrays, cumulative_weights: Any, seed_count: int) -> tuple[Any, Arrays]:
    """Return the next key and `SCAN_LENGTH` batches. Only this function is compiled again for a dataset's length."""
    key, sampling_key = jax.random.split(key)
    shape = (SCAN_LENGTH, seed_count, BATCH_SIZE) if seed_count > 1 else (SCAN_LENGTH, BATCH_SIZE)
    if cumulative_weights is None:
        rows = jax.random.randint(sampling_key, shape, 0, len(data["states"]))
    else:
        rows = jnp.searchsorted(cumulative_weights, jax.random.uniform(sampling_key, shape))
    return key, {name: array[rows] for name, array in data.items()}


def build_training(method: str, seed_count: int, precision: str, unroll: int) -> tuple[Callable, Callable]:
    """Return a function that creates the training state, and one that advances it by a number of updates."""
    optimiser, dtype = optax.adam(3e-4), jnp.bfloat16 if precision == "bf16" else jnp.float32
    compute_gradients = jax.grad(compute_iql_loss if method == "IQL" else compute_bc_loss)

    def initialize(key: Any, state_dim: int, action_dim: int) -> Any:
        parameters = {"policy": init_mlp(key, state_dim, action_dim)}
        if method == "IQL":
            keys = jax.random.split(key, 3)
            parameters["value"] = init_mlp(keys[0], state_dim, 1)
            parameters["critics"] = jax.vmap(lambda twin_key: init_mlp(twin_key, state_dim + action_dim, 1))(keys[1:])
        return parameters, parameters.get("critics"), optimiser.init(parameters)

    def update(state: Any, batch: Arrays) -> Any:
        parameters, target, moments = state
        steps, moments = optimiser.update(compute_gradients(parameters, target, batch, dtype), moments)
        parameters = optax.apply_updates(parameters, steps)
        target = target and optax.incremental_update(parameters["critics"], target, 0.005)
        return (parameters, target, moments), None

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def initialize_seeds(state_dim: int, action_dim: int) -> Any:
        keys = jax.random.split(jax.random.key(0), seed_count)
        initialize_seed = functools.partial(initialize, state_dim=state_dim, action_dim=action_dim)
        return jax.vmap(initialize_seed)(keys) if seed_count > 1 else initialize_seed(keys[0])

    @functools.partial(jax.jit, donate_argnums=0)
    def run_block(state: Any, block: Arrays) -> Any:
        return jax.lax.scan(jax.vmap(update) if seed_count > 1 else update, state, block, unroll=unroll)[0]

    def advance(state: Any, data: Arrays, cumulative_weights: Any, updates: int) -> Any:
        key = jax.random.key(1)
        for _ in range(-(-updates // SCAN_LENGTH)):
            key, block = sample_block(key, data, cumulative_weights, seed_count)
            state = run_block(state, block)
        return state

    return initialize_seeds, advance


def load_arrays(path: str) -> Arrays:
    names = {"states": "observations", "next_states": "next_observations"}
    with h5py.File(path) as file:
        keys = ("states", "next_states", "actions", "rewards", "terminals", "timeouts")
        return {key: file[names.get(key, key)][:].astype(np.float32) for key in keys}


def measure_update_rate(
    data: str, updates: int, method: str = "BC", seeds: int = 1, precision: str = "fp32", unroll: int = 1
) -> float:
    """Return updates per second, summed over the seeds. Compilation is not timed. On a GPU, JAX's fp32 is TF32."""
    arrays = load_arrays(data)
    arrays = jax.device_put(arrays if method == "IQL" else {name: arrays[name] for name in ("states", "actions")})
    initialize, advance = build_training(method, seeds, precision, unroll)
    state = initialize(arrays["states"].shape[1], arrays["actions"].shape[1])
    state = jax.block_until_ready(advance(state, arrays, None, 2 * SCAN_LENGTH))
    updates, start_time = -(-updates // SCAN_LENGTH) * SCAN_LENGTH, time.perf_counter()
    jax.block_until_ready(advance(state, arrays, None, updates))
    return updates * seeds / (time.perf_counter() - start_time)


def measure_update_rates(cases: Sequence[dict[str, Any]]) -> list[float]:
    return [measure_update_rate(**case) for case in cases]


def train_experiment(paths: Sequence[str], updates: int, seeds: int, unroll: int = 1) -> int:
    """Train BC, filtered BC, RWR and UDRL on each dataset, and return the number of trained policies.

    Runs whose networks have the same shape share one compilation of the updates.
    """
    initialize, advance = build_training("BC", seeds, "fp32", unroll)
    policies = []
    for arrays in map(load_arrays, paths):
        rewards = np.split(arrays["rewards"], np.flatnonzero((arrays["terminals"] + arrays["timeouts"])[:-1]) + 1)
        returns, lengths = np.array([episode.sum() for episode in rewards]), list(map(len, rewards))
        return_to_go = np.concatenate([episode[::-1].cumsum()[::-1] for episode in rewards])
        horizons = np.concatenate([np.arange(length, 0, -1) for length in lengths])
        states, actions = jnp.asarray(arrays["states"]), jnp.asarray(arrays["actions"])
        for inputs, weights in (
            (states, np.ones(len(returns))),
            (states, returns >= np.quantile(returns, 0.9)),
            (states, np.exp((returns - returns.max()) / np.ptp(returns) / 0.1)),
            (jnp.asarray(np.column_stack([arrays["states"], return_to_go, horizons])), np.ones(len(returns))),
        ):
            cumulative = np.repeat(weights, lengths).cumsum()
            cumulative_weights = jnp.asarray(cumulative / cumulative[-1])
            data = {"states": (inputs - inputs.mean(0)) / inputs.std(0), "actions": actions}
            state = initialize(inputs.shape[1], actions.shape[1])
            policies.append(advance(state, data, cumulative_weights, updates)[0])
    return len(jax.device_get(policies)) * seeds


if __name__ == "__main__":
    serve_call(globals())
