_target_: offline_udrl.IQL
search:  # what `udrl tune` tries
  learning_rate: {log: [1e-4, 3e-3]}
  expectile: {uniform: [0.6, 0.95]}
  beta: {log: [0.5, 10]}
