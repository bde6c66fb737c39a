_target_: offline_udrl.FlowUDRL
search:  # what `udrl tune` tries
  learning_rate: {log: [1e-3, 2e-2]}
  guidance: {uniform: [1, 4]}
