# @package _global_
# Our own MuJoCo suite, generated on first use with no download. Needs the mujoco extra.
seeds: 5
out: results/sac
hydra:
  sweeper:
    params:
      dataset: >-
        sac-halfcheetah-medium,sac-halfcheetah-replay,sac-halfcheetah-medium-expert,
        sac-hopper-medium,sac-hopper-replay,sac-hopper-medium-expert,
        sac-walker2d-medium,sac-walker2d-replay,sac-walker2d-medium-expert
      method: bc,filtered_bc,rwr,udrl
