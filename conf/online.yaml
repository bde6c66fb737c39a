# udrl online: learn by interaction. Give a dataset or online.policy to start from; train.updates is then the pre-training.
defaults:
  - sections/dataset
  - sections/train
  - sections/eval
  - sections/compute
  - sections/report
  - sections/online
  - _self_
  - dataset: null
  - method: udrl

seeds: 1
out: null  # by default results/online
# For this verb, these replace the defaults that follow.
dataset: {source: null}
train: {hidden: [64, 64], gaussian: true}
