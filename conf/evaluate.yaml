# udrl evaluate: score stored policies again. Any eval setting that you do not give stays as it was in the run.
defaults:
  - sections/eval
  - sections/compute
  - sections/report
  - _self_

out: null    # a directory that `udrl run` wrote
datasets: [] # score only the policies of these: names, or patterns such as '*hopper*'
video: null  # also record an episode of each method at this commanded return
imports: []  # your modules that register the environment, or define a method that no YAML file of yours names
