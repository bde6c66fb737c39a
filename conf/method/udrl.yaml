_target_: offline_udrl.UDRL
search:  # what `udrl tune` tries
  learning_rate: {log: [1e-3, 2e-2]}
  weight_decay: {log: [1e-4, 0.3]}
