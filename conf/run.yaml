# udrl run: train and score methods on datasets, and write the report.
defaults:
  - sections/dataset
  - sections/train
  - sections/eval
  - sections/compute
  - sections/report
  - _self_
  - dataset: null
  - method: null

default_methods: [bc, filtered_bc, rwr, udrl]  # compared when no method is given
seeds: 3    # how many training seeds, or a list of them
out: null   # the output directory; by default results/DATASET
