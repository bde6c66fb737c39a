# @package _global_
# For `udrl online`: LunarLander with the whole return paid at the last step. Needs the box2d extra.
seeds: 5
online:
  env: LunarLander-v3
  delayed_reward: true
  steps: 4e6
  collection_limit: 350
  buffer: 96
  forget: 16
  best: 40
  episodes: 48
  temperature: 0.94
  commit: 0.001
  return_scale: 0.005
  horizon_scale: 0.003
train:
  batch_size: 512
  learning_rate: 3e-3
eval:
  episodes: 40
  greedy: false
