_target_: offline_udrl.TD3BC
search:  # what `udrl tune` tries
  learning_rate: {log: [1e-4, 3e-3]}
  alpha: {log: [0.3, 20]}
