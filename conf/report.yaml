# udrl report: rebuild tables and figures from the records.
defaults:
  - sections/report
  - _self_

out: null    # a directory that `udrl run` wrote
pack: false  # also write its records, without weights, as the one file records.tar.xz
