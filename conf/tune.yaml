# udrl tune: search each method's `search` space with the same budget, then run the winners and write the report.
defaults:
  - sections/dataset
  - sections/train
  - sections/eval
  - sections/compute
  - sections/report
  - sections/tune
  - _self_
  - dataset: null
  - method: null

default_methods: [bc, filtered_bc, rwr, udrl]  # compared when no method is given
seeds: 3    # how many training seeds, or a list of them
out: null   # the output directory; by default results/DATASET
