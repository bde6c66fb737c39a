"""Train d3rlpy's TD3+BC, and put it in one table with our BC and UDRL: python examples/d3rlpy_beside_ours.py

d3rlpy pins an older Gymnasium than it needs, so install it first and this package after it.
"""

import d3rlpy
import numpy as np

import offline_udrl as udrl

UPDATES, SEEDS, OUT = 3000, 2, "results/beside-d3rlpy"


def train(data, seed):
    """Return a function from one observation to one action."""
    terminal = data.endings == 0
    episodes = [
        d3rlpy.dataset.Episode(
            np.array(data.observations[start:stop]),
            np.array(data.actions[start:stop]),
            data.rewards[start:stop, None].astype(np.float32),
            terminated=bool(ended),
        )
        for start, stop, ended in zip(data.starts, data.stops, terminal, strict=True)
    ]
    d3rlpy.seed(seed)
    algorithm = d3rlpy.algos.TD3PlusBCConfig(
        observation_scaler=d3rlpy.preprocessing.StandardObservationScaler(),
        action_scaler=d3rlpy.preprocessing.MinMaxActionScaler(),
    ).create()
    algorithm.fit(
        d3rlpy.dataset.create_infinite_replay_buffer(episodes),
        n_steps=UPDATES,
        n_steps_per_epoch=UPDATES,
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
    )
    return lambda observation: algorithm.predict(observation[None])[0]


if __name__ == "__main__":
    data = udrl.load_dataset("pendulum-mixed")
    udrl.compare(data, [udrl.BC(), udrl.UDRL()], seeds=SEEDS, train=udrl.Train(updates=UPDATES), out=OUT)
    policies = [train(data, seed) for seed in range(SEEDS)]
    print(udrl.score(policies, data, name="TD3+BC (d3rlpy)", updates=UPDATES, batch_size=256, out=OUT))
