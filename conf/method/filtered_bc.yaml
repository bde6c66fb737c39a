_target_: offline_udrl.FilteredBC
search:  # what `udrl tune` tries
  learning_rate: {log: [1e-3, 2e-2]}
  weight_decay: {log: [1e-4, 0.3]}
  fraction: {log: [0.02, 0.6]}
