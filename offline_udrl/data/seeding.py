"""The seeds that environments are reset with."""

import numpy as np

SCORING_STREAM, TUNING_STREAM, COLLECTION_STREAM, MONITORING_STREAM = range(4)  # separate streams of reset seeds


def generate_episode_seeds(count: int, *stream: int) -> list[int]:
    """Reset seeds that no other stream shares. A longer list begins with the shorter one."""
    return np.random.SeedSequence([len(stream), *stream]).generate_state(count).tolist()


def generate_evaluation_seeds(role: str, count: int, eval_seed: int, training_seed: int) -> list[int]:
    """Every method and command meets the same starts at a training seed. Tuning rollouts have starts of their own."""
    return generate_episode_seeds(count, eval_seed, TUNING_STREAM if role == "tune" else SCORING_STREAM, training_seed)
