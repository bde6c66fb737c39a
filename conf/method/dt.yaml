_target_: offline_udrl.DT
search:  # what `udrl tune` tries
  learning_rate: {log: [5e-5, 3e-3]}
  dropout: [0, 0.1, 0.2]
  context: [5, 10, 20]
