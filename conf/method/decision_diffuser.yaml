_target_: offline_udrl.DecisionDiffuser
search:  # what `udrl tune` tries
  learning_rate: {log: [1e-3, 2e-2]}
  guidance: {uniform: [1, 4]}
