# udrl collect: roll out a policy and write a Minari dataset.
defaults:
  - sections/collect
  - _self_
