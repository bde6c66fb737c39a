_target_: offline_udrl.CQL
search:  # what `udrl tune` tries
  learning_rate: {log: [1e-4, 3e-3]}
  weight: {log: [0.5, 20]}
  discrete_weight: {log: [0.1, 10]}
