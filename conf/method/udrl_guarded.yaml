_target_: offline_udrl.GuardedUDRL
search:  # what `udrl tune` tries
  learning_rate: {log: [1e-3, 1e-2]}
  reach: {uniform: [0.5, 3]}
  tilt: {uniform: [0, 20]}
