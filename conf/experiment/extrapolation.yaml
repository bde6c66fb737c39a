# @package _global_
# Can a method pass the best episode that it saw? The best 20% are withheld. Give it any dataset.
seeds: 5
out: results/extrapolation
dataset:
  drop_best: 0.2
hydra:
  sweeper:
    params:
      method: bc,filtered_bc,rwr,udrl,udrl_guarded
