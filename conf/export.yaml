# udrl export: write policy.onnx, and a note on how to call it, beside each stored policy. Needs the onnx extra.
defaults:
  - sections/compute
  - _self_

out: null    # a directory that `udrl run` wrote
imports: []  # your modules that define a method, unless a YAML file of yours names them
