_target_: offline_udrl.RWR
search:  # what `udrl tune` tries
  learning_rate: {log: [1e-3, 2e-2]}
  weight_decay: {log: [1e-4, 0.3]}
  temperature: {log: [0.01, 0.5]}
